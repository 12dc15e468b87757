"""Users' optimizers whose step takes a closure."""

import torch


class ThroughData(torch.optim.SGD):
    """It moves the weights in a way that their version counters do not show."""

    def step(self, closure):
        params = [param for group in self.param_groups for param in group["params"]]
        for param in params:
            param.data.add_(0.01)
        closure()
        for param in params:
            param.data.sub_(0.01)
        super().step()


class NeverCalls(torch.optim.SGD):
    def step(self, closure):
        super().step()
