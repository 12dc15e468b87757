"""A workload whose step takes a known time."""

import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

import optlab


def make(seconds):
    def loss(model, batch):
        if model.training:
            time.sleep(seconds)
        return (model(batch[0]) - batch[1]).square().mean()

    inputs = torch.linspace(-1, 1, 64).reshape(16, 4)
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    return optlab.Workload(model=nn.Linear(4, 1), loss=loss, train=data, val=data)
