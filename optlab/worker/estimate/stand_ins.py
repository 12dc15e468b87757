"""What takes the place of native kernels, other ranks and the host's memory in a trace."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from optlab.catalog.host import Host
from optlab.catalog.traits import Trait
from optlab.nn import checkpointing
from optlab.optim.fused import backends
from optlab.optim.fused.batch import Backend
from optlab.optim.fused.cpu import polar as cpu_polar
from optlab.optim.fused.muon import polar
from optlab.schema.trial import Cell, Choice, default_choice
from optlab.worker.estimate.patching import patched, patched_environment
from optlab.worker.process.ranks import Ranks
from optlab.worker.train import build
from optlab.worker.train.dry_run import dry_run, first_batch, preserving_state
from optlab.worker.train.run import Run
from optlab.worker.treatments import checkpointing as recompute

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
    """One of several ranks that all see the same."""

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
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers "fake"
    wrap = DistributedDataParallel.__init__

    def wrap_alone(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        wrap(self, *args, **kwargs)
        self.register_comm_hook(None, noop_hook)  # the fake group's all-reduce returns nothing

    # At these stages the last rank needs the most: it owns the last layers, whose gradients come
    # while the activations are still held.
    rank = cell.ranks - 1 if cell.choices["parallel"].options.get("stage") in (1, 2) else 0
    with (
        patched_environment(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(cell.ranks)),
        patched(DistributedDataParallel, "__init__", wrap_alone),
    ):
        dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=cell.ranks)
        try:
            yield _AlikeRanks(rank, cell.ranks)
        finally:
            dist.destroy_process_group()


@contextmanager
def without_kernels(host: Host | None = None) -> Iterator[None]:
    """Our native kernels allocate nothing, and would read memory that is not there."""
    on_cpu, find = host is not None and host.device == "cpu", backends._cpu
    load = cpu_polar.library_or_reason

    def backend(*args: Any) -> Backend | str:
        found = find(*args) if on_cpu and len(args) == 2 else Backend("fake", NotImplemented)
        if isinstance(found, str):
            return found
        return found._replace(prepare=lambda *_: lambda *_: (1.0, 1.0))

    def library() -> Any:
        return SimpleNamespace(optlab_has_polar=load().optlab_has_polar, optlab_polar=id)  # type: ignore[union-attr]

    def method(dtype: str, *_: Any) -> polar.Method:
        native = host is not None and "bfloat16" in host.native_dtypes
        return polar.Method(polar.DTYPES.get(dtype, torch.bfloat16 if native else torch.float32))

    with (
        patched(backends, "_cpu", backend),
        patched(backends, "_triton", backend),
        patched(cpu_polar, "library_or_reason", library),
        patched(polar, "choose_method", polar.choose_method if on_cpu else method),
    ):
        yield


@contextmanager
def with_torchao_fused(cell: Cell) -> Iterator[None]:
    """Its compiled 8-bit step holds only the two new moments in fp32, until it has their scales."""

    def update(param: Tensor, grad: Tensor, step: Tensor, moment: Tensor, *_: Any) -> None:
        if hasattr(moment, "codes"):
            grad.new_empty((2, *grad.shape), dtype=torch.float32)

    with ExitStack() as stack:
        if cell.choices["optimizer"].name == "torchao-adamw-8bit":
            adam = importlib.import_module("torchao.optim.adam")
            stack.enter_context(patched(adam, "single_param_adam", update))
        yield


@contextmanager
def with_host_memory() -> Iterator[None]:
    """Every fake tensor says that it is on the CPU, so a move there must ask for a copy."""

    def to_host(tensor: Tensor) -> Tensor:
        return tensor.to("cpu", copy=True)

    with (
        patched(Tensor, "cpu", to_host),
        patched(checkpointing, "to_host", lambda tensor: to_host(tensor.detach())),
    ):
        yield


@contextmanager
def without_dry_runs() -> Iterator[None]:
    """They only gather evidence, need less memory than a step, and take a third of a trace."""

    def prepare(run: Run) -> None:
        if any(map(is_lazy, run.model.parameters())):
            dry_run(run)  # which gives lazy layers their shapes
        with preserving_state(run):
            first_batch(run)  # which settles the dtypes of a batch

    with (
        patched(build, "dry_run", prepare),
        patched(recompute, "forward_pass", lambda run, batch: None),
    ):
        yield
