"""Small workloads of a user's own, each built to show one behaviour."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import optlab


def points(count, width=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, width, generator=generator)
    return TensorDataset(inputs, inputs[:, :1].sin() + inputs[:, 1:2] * inputs[:, 2:3])


def squared_error(model, batch):
    return nn.functional.mse_loss(model(batch[0]).float(), batch[1].float())


def regression(width=16, dropout=0.0, batch_norm=False, depth=1, samples=64):
    layers = [nn.Linear(8, width), nn.BatchNorm1d(width) if batch_norm else nn.LayerNorm(width)]
    for _ in range(depth):
        layers += [nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, width)]
    model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(width, 1))
    return optlab.Workload(model, squared_error, points(samples), points(10, seed=1))


def with_loss(loss):
    made = regression()
    return optlab.Workload(made.model, loss, made.train, made.val)


def on_training_calls(act):
    """`act(step, loss)` sees each training step, counted from 1; the dry run is step 0."""
    calls = iter(range(10**9))

    def loss(model, batch):
        value = squared_error(model, batch)
        return act(next(calls), value) if model.training else value

    return with_loss(loss)


def sleeping(seconds, slow_first=1, slow_evaluation=1):
    calls = iter(range(10**9))

    def loss(model, batch):
        if model.training:
            time.sleep(seconds * (slow_first if next(calls) == 1 else 1))
        else:
            time.sleep(seconds * slow_evaluation)
        return squared_error(model, batch)

    return with_loss(loss)


def overflowing(steps):
    return on_training_calls(lambda step, loss: loss * 1e30 if step in steps else loss)


def faulty(fault, marker=None):
    """Fails at step 3. With a marker, only while that file does not exist, and it makes it."""

    def act(step, loss):
        if step != 3 or (marker and Path(marker).exists()):
            return loss
        if marker:
            Path(marker).write_text(str(os.getpid()))
        if fault == "nan":
            return loss * float("nan")
        if fault == "raise":
            raise KeyError("no such column")
        if fault == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        if fault == "exit":
            sys.exit(3)
        if fault == "hard-exit":
            os._exit(4)
        if fault in ("SIGKILL", "SIGSEGV"):
            os.kill(os.getpid(), getattr(signal, fault))
        if fault == "flood":
            for _ in range(2000):
                print("x" * 10_000)
        if fault == "hang":
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            print("child", child.pid, flush=True)
            time.sleep(600)
        return loss

    return on_training_calls(act)


class Ones(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))


def ones(power):
    """Weights of 1.0 and no matmul: the gradient is 1, or 2w."""
    data = TensorDataset(torch.zeros(8))
    return optlab.Workload(Ones(), lambda model, _: (model.weight**power).sum(), data, data)


def padded():
    """Two samples, with 2 and 14 counted tokens."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(2, 16, 4, generator=generator)
    labels = torch.randint(3, (2, 16), generator=generator)
    labels[0, 2:] = labels[1, 14:] = -100
    data = TensorDataset(inputs, labels)
    return optlab.Workload(
        nn.Linear(4, 3),
        lambda model, batch: nn.functional.cross_entropy(model(batch[0]).mT, batch[1]),
        data,
        data,
        count=lambda batch: (batch[1] != -100).sum(),
        tokens=16,
    )


class Stream(IterableDataset):
    def __iter__(self):
        return ({"x": x, "y": y, "name": "text"} for x, y in points(10))


def streamed():
    def loss(model, batch):
        return squared_error(model, (batch["x"], batch["y"]))

    return optlab.Workload(regression().model, loss, Stream(), Stream())


def mislabelled(how):
    def loss(model, batch):
        if how == "own-autocast":
            with torch.autocast("cpu", torch.bfloat16):
                return squared_error(model, batch)
        if how == "no-autocast":
            with torch.autocast("cpu", enabled=False):
                return squared_error(model, batch)
        if how == "vector":
            return model(batch[0])
        return squared_error(model, batch).detach()

    return with_loss(loss)


class Idle(torch.optim.SGD):
    def step(self, closure=None):
        return None


class Sign(torch.optim.Optimizer):
    def __init__(self, params, lr=0.003):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                param.sub_(param.grad.sign(), alpha=group["lr"])


def toy(name, **options):
    """The suite entry for one of the workloads above."""
    return {"target": f"support.toys:{name}", **options}
