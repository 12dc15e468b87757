"""A workload whose loss is its one weight, and an optimizer that sets that weight."""

import time
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

import optlab


def make(start):
    """`start` names a file that holds the untrained loss."""
    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(float(Path(start).read_text()))
    data = TensorDataset(torch.ones(4, 1))
    return optlab.Workload(model, lambda model, batch: model(batch[0]).mean(), data, data)


class Planted(torch.optim.Optimizer):
    """After t steps of `seconds` each, the loss is 1 + gain / sqrt(t)."""

    def __init__(self, params, gain, seconds=0.0, lr=1.0, weight_decay=0.0):
        super().__init__(params, {"lr": lr})
        self.gain, self.seconds, self.steps = gain, seconds, 0

    def step(self, closure=None):
        time.sleep(self.seconds)
        self.steps += 1
        self.param_groups[0]["params"][0].data.fill_(1 + self.gain / self.steps**0.5)
