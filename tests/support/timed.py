"""A workload and an optimizer in which each part takes a known time, on a clock of the test's."""

import time
from contextlib import contextmanager
from functools import partial
from itertools import count
from unittest import mock

import torch
from torch import nn
from torch.utils.data import default_collate

import optlab

_now = [0.0]


@contextmanager
def fake_clock():
    """Time passes through `spend` alone, and by a nanosecond for each reading."""
    with mock.patch.object(time, "perf_counter", partial(spend, 1e-9)):
        yield


def spend(seconds):
    _now[0] += seconds
    return _now[0]


def workload(width=64, slow_every=0, output="tensor"):
    """Loading takes 100 s and a pass 1 s, or 9 s for one pass in every `slow_every`."""
    data, passes = list(torch.randn(16, width)), count()

    def collate(samples):
        spend(100)
        return default_collate(samples)

    def predict(model, batch):
        spend(9 if slow_every and next(passes) % slow_every == 0 else 1)
        y = model(batch)
        return {"tensor": y, "tuple": (y,), "large": y * 1e6}[output]

    return optlab.Workload(
        model=nn.Sequential(nn.Linear(width, width, bias=False)),
        loss=lambda model, batch: (predict(model, batch) - batch).float().square().mean(),
        train=data,
        val=data,
        collate=collate,
        predict=predict,
        tokens=3,
    )


def timed(**options):
    return {"target": "support.timed:workload", **options}


class SlowSGD(torch.optim.SGD):
    """Its first step takes 50 s, and each later one 0.25 s."""

    def step(self, closure=None):
        spend(0.25 if getattr(self, "warm", False) else 50)
        self.warm = True
        return super().step(closure)
