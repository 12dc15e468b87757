"""A small model with everything that the techniques act on, and a user's own optimizer."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import optlab


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(64, 64)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(64, 64)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def loss(model, batch):
    tokens, targets = batch
    return nn.functional.cross_entropy(model(tokens).float(), targets)


def make():
    tokens = torch.arange(64)
    data = TensorDataset(tokens, (tokens * 7 + 3) % 64)
    return optlab.Workload(model=Model(), loss=loss, train=data, val=data)


class Descent(torch.optim.SGD):
    def __init__(self, params, lr, note=""):
        super().__init__(params, lr, momentum=0.5)
