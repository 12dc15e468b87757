"""What takes the place of native kernels, other ranks and the host's memory in a trace."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from optlab.catalog.traits import Trait
from optlab.nn import checkpointing
from optlab.optim.fused import backends
from optlab.optim.fused.batch import Backend
from optlab.schema.trial import Cell, Choice, default_choice
from optlab.worker.estimate.fake import FakeTensors
from optlab.worker.process.ranks import Ranks

_PERIODS = ("update_proj_gap", "precondition_frequency")
"""Optimizers' options that say how often a costly step recurs."""


def as_traced(cell: Cell) -> Cell:
    """The cell without what needs values, and with its costliest step made the second."""
    choices = cell.choices | {"compile": default_choice("compile")}
    optimizer, layers = choices["optimizer"], choices["layers"]
    recurring = [key for key in _PERIODS if 0 < optimizer.options.get(key, 0) < cell.train.steps]
    choices["optimizer"] = optimizer.with_options(**dict.fromkeys(recurring, 1))
    off = {"threshold": 0.0, "start_step": 0}
    choices["layers"] = layers.with_options(**{k: x for k, x in off.items() if k in layers.options})
    traced = cell.replace(choices=choices, workload=without_weights(cell.workload))
    return traced.with_train(init_from=None, threads=None, workers=0)


def without_weights(workload: Choice) -> Choice:
    loads = not workload.target and workload.options.get("pretrained")
    return workload.with_options(pretrained=False) if loads else workload


class _AlikeRanks(Ranks):
    """The first of several ranks that all see the same."""

    def share_threads(self) -> None:
        pass

    def gather(self, value: Any) -> list[Any]:
        return [value] * self.size

    def _reduce(self, values: list[float], operation: str) -> list[float]:
        return [each * self.size for each in values] if operation == "SUM" else values


@contextmanager
def fake_ranks(cell: Cell) -> Iterator[Ranks]:
    if Trait.DISTRIBUTED not in cell.choices["parallel"].traits:
        yield Ranks()
        return
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers "fake"
    with patch.dict("os.environ", RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(cell.ranks)):
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=cell.ranks)
        try:
            yield _AlikeRanks(0, cell.ranks, torch.device("cpu"))
        finally:
            dist.destroy_process_group()


@contextmanager
def without_kernels(fake: FakeTensors) -> Iterator[None]:
    """Our fused kernels allocate nothing, and would read memory that is not there."""

    def backend(*_: Any) -> Backend:
        return Backend("fake", lambda *_: lambda *_: (1.0, 1.0))

    def to_host(tensor: Tensor) -> Tensor:
        copy = tensor.detach().clone()
        fake.timeline.move_to_host(fake.block(copy))
        return copy

    with ExitStack() as stack:
        stack.enter_context(patch.object(backends, "_cpu", backend))
        stack.enter_context(patch.object(backends, "_triton", backend))
        stack.enter_context(patch.object(checkpointing, "to_host", to_host))
        yield
