"""A small workload that holds or allocates SIZE more bytes, in a choice of ways."""

from itertools import count, islice

import torch
from torch import nn

import optlab
from optlab.worker.train.batches import sample_order

SIZE = 4_000_000
TEACHER = None


def temporary():
    torch.empty(SIZE, dtype=torch.uint8)


def teacher():
    return nn.Embedding(SIZE // 16, 4).requires_grad_(False)


def ask_global_teacher():
    return TEACHER.weight[0].sum() * 0


class Distiller:
    def __init__(self):
        self.teachers = {"first": teacher()}

    def ask(self):
        return self.teachers["first"].weight[0].sum() * 0


def workload(how):
    global TEACHER
    TEACHER = teacher() if how == "teacher-in-global" else None
    model, calls, queue = nn.Linear(4, 4), count(), []
    table = torch.randn(SIZE // 16 if how == "large-dataset" else 96, 4)
    data = list(table[:96, None])
    middle = next(islice(sample_order(96, seed=0), 40, None))  # of step 11, with batches of 4
    if how == "one-long-sample":
        data[middle] = torch.randn(1000, 4)
    if how == "large-by-value":
        table[middle, 0] = 100
    if how == "model-attribute":
        model.cache = [torch.zeros(SIZE // 4)]
    ask = Distiller().ask if how == "teacher-in-object" else ask_global_teacher
    own = teacher() if how == "teacher-in-closure" else None

    def loss(model, batch):
        call = next(calls)
        if (how, call) == ("one-large-step", 17) or batch.shape[1] > 1 or batch.max() == 100:
            temporary()
        if how == "large-evaluation" and not model.training:
            temporary()
        if how == "growing-queue" and model.training and len(queue) < 20:
            queue.append(torch.zeros(SIZE // 80))
        extra = ask() if how in ("teacher-in-global", "teacher-in-object") else 0
        extra += 0 if own is None else own.weight[0].sum() * 0
        return (model(batch[:, 0].clamp(max=3)) - table[0]).square().mean() + extra

    def collate(samples):
        return nn.utils.rnn.pad_sequence(samples, batch_first=True)

    return optlab.Workload(model, loss, data, data[:4], collate=collate)


class LateSGD(torch.optim.SGD):
    calls = 0

    def step(self, closure=None):
        self.calls += 1
        if self.calls == 15:
            temporary()
        return super().step(closure)
