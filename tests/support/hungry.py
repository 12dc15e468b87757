"""Workloads that strain a device's memory or its flags, and an optimizer that waits for it."""

import torch
from support.toys import on_training_calls, points, regression, squared_error
from torch import nn
from torch.utils.data import TensorDataset

import optlab

SCRATCH_BYTES = 2**18


def fusable():
    """Its eager pass needs scratch memory for each sample, which a compiler fuses away."""
    made = regression(width=64)

    def loss(model, batch):
        if not torch.compiler.is_compiling():
            batch[0].new_zeros(len(batch[0]) * SCRATCH_BYTES // 4)
        return squared_error(model, batch)

    return optlab.Workload(made.model, loss, made.train, made.val)


def gradient_penalty():
    """Its forward pass takes gradients, and so needs its activations."""
    made = regression()

    @torch.enable_grad()
    def loss(model, batch):
        inputs = batch[0].detach().requires_grad_()
        [slope] = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return squared_error(model, batch) + slope.square().mean()

    return optlab.Workload(made.model, loss, made.train, made.val)


def infinite_gradient():
    """The loss of its fourth step is finite, and that step's gradients are not."""

    def act(step, loss):
        return loss + (loss - loss.detach()).sqrt() if step == 4 else loss

    return on_training_calls(act)


def large_buffer():
    made = regression()
    made.model.register_buffer("table", torch.zeros(2**18))
    return made


def one_large_matrix():
    model = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512), nn.Linear(512, 1))
    return optlab.Workload(model, squared_error, points(16), points(4, seed=1))


def convolution(tf32_from):
    """It asks for TF32 by torch's new flags, in its "setup" or in each "forward" pass."""
    torch.backends.fp32_precision = "tf32"
    model = nn.Sequential(nn.Conv1d(8, 4, 3), nn.Flatten(), nn.Linear(8, 1))
    data = TensorDataset(torch.randn(16, 8, 4), torch.randn(16, 1))

    def loss(model, batch):
        if tf32_from == "forward":
            torch.backends.cudnn.conv.fp32_precision = "tf32"
        return squared_error(model, batch)

    return optlab.Workload(model, loss, data, data)


class ReadingSGD(torch.optim.SGD):
    def step(self, closure=None):
        for param in self.param_groups[0]["params"][:2]:
            param.grad.sum().item()
        super().step()


def hungry(name, **options):
    return {"target": f"support.hungry:{name}", **options}
