"""A tiny workload that uses every kind of state, and trials of it that can be cut short."""

import dataclasses
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset

import optlab

before_forward = []
"""Functions of the model that every pass calls, so that a test can make one fail."""


class Noisy(Dataset):
    def __init__(self, size):
        self.x = torch.randn(size, 8)
        self.y = self.x[:, :4].argmax(1)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = random.random() + float(np.random.rand()) + torch.rand(8)
        return self.x[index] + 0.1 * noise, self.y[index]


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in range(len(self.data)))


class Net(nn.Module):
    def __init__(self, classes=4):
        super().__init__()
        self.stem, self.norm = nn.Linear(8, 64), nn.BatchNorm1d(64)
        self.body, self.head = nn.Linear(64, 64), nn.Linear(64, classes)

    def forward(self, x):
        x = F.dropout(self.norm(self.stem(x)).relu(), 0.2, self.training)
        return self.head(self.body(x).relu())


def loss(model, batch):
    value = F.cross_entropy(model(batch[0]).float(), batch[1])
    for call in before_forward:
        call(model)
    return value


def make(streamed=False, classes=4):
    train, held_out = Noisy(22), Noisy(8)
    val = TensorDataset(held_out.x, held_out.y)
    return optlab.Workload(Net(classes), loss, Stream(train) if streamed else train, val)


NET = {"target": "support.resumable:make"}


def sitting(folder, stop_after=None, workload=NET, train=None, **axes):
    """One run of a trial in this process, which gets a real SIGTERM in step `stop_after`."""
    from support.trials import context

    from optlab.worker.process.outcome import run_trial
    from optlab.worker.treatments.base import Treatment

    def before_step(self, step):
        if step + 1 == stop_after and self.choice.axis == "precision":
            os.kill(os.getpid(), signal.SIGTERM)

    made = context(workload, {"steps": 9, "eval_every": 4, **(train or {})}, **axes)
    original, Treatment.before_step = Treatment.before_step, before_step
    try:
        return run_trial(dataclasses.replace(made, folder=folder and Path(folder)))
    finally:
        Treatment.before_step = original


def files(folder):
    return sorted(path.name for path in Path(folder, "checkpoints").glob("*/*"))
