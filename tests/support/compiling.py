"""Backends and workloads for the tests of the compile axis, and a clean compiler for each test."""

import os
from contextlib import contextmanager
from unittest import mock

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends import registry
from torch.utils.data import TensorDataset

import optlab

calls = []
"""One entry for each run of a graph that `counting` compiled."""


@contextmanager
def clean_compiler():
    """A trial has a process to itself, and leaves compiled code, backends and variables behind."""
    torch.compiler.list_backends()  # the built-in ones register once, on first use
    calls.clear()
    torch._dynamo.reset()
    with (
        mock.patch.dict(os.environ),
        mock.patch.dict(registry._BACKENDS),
        mock.patch.dict(registry._COMPILER_FNS),
    ):
        yield
    torch._dynamo.reset()


def counting(graph, inputs, options=None):
    def run(*args):
        calls.append(options)
        return graph(*args)

    return run


def skips_activation(graph, inputs):
    for node in graph.graph.nodes:
        if node.target is F.gelu:
            node.target = torch.clone
    graph.recompile()
    return graph


def halves_gradients(graph, inputs):
    return lambda *args: [(x + x.detach()) / 2 for x in graph(*args)]


def needs_a_library(graph, inputs):
    raise ModuleNotFoundError("No module named 'absent'")


class Net(nn.Module):
    def __init__(self, dropout, graph_break):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)
        self.dropout, self.graph_break = dropout, graph_break

    def forward(self, x, repeats=1):
        x = F.dropout(F.gelu(self.up(x)), self.dropout, self.training)
        if self.graph_break:
            torch._dynamo.graph_break()
        return self.down(x) * repeats


def workload(dropout=0.0, graph_break=False, new_tag_every=0, predicts=True):
    """With `new_tag_every`, batches carry a string that changes, and each one is a new graph."""
    inputs = 3 * torch.randn(64, 16)
    data = TensorDataset(inputs, inputs.flip(1) / 10)
    seen = [0]

    def collate(samples):
        seen[0] += 1
        tag = "x" * (1 + seen[0] // new_tag_every) if new_tag_every else "x"
        return (*torch.utils.data.default_collate(samples), tag)

    def predict(model, batch):
        return model(batch[0], 1 + (len(batch[2]) > 1000))

    return optlab.Workload(
        model=Net(dropout, graph_break),
        loss=lambda model, batch: F.mse_loss(predict(model, batch).float(), batch[1].float()),
        train=data,
        val=data,
        collate=collate,
        predict=predict if predicts else None,
    )


def net(**options):
    return {"target": "support.compiling:workload", **options}
