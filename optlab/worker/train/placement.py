"""When the weights move to an accelerator, and the build's own peak there.

A model that the cell quantizes, casts in part or shards may only fit the device afterwards. Its
weights therefore wait in host memory, and move as they reach their final form.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from optlab.catalog.traits import Trait
from optlab.nn import find_blocks
from optlab.worker.meters.devices import Device
from optlab.worker.train.run import Run

_SHRUNK_BEFORE_DRY_RUN = (Trait.PACKS_WEIGHTS, Trait.CASTS_FROZEN)
_SHRUNK_AFTER_DRY_RUN = (Trait.SHARDS_WEIGHTS, Trait.INT8_WEIGHTS)


def move_after_cast(run: Run) -> None:
    """Move the model, or only its buffers if the cell is about to shrink the weights."""
    shrinks = any(map(run.has, (*_SHRUNK_BEFORE_DRY_RUN, *_SHRUNK_AFTER_DRY_RUN)))
    waits = shrinks and run.device != torch.device("cpu")
    move_model(run, but=run.model.parameters() if waits else ())


def move_after_adapters(run: Run) -> None:
    """Move the rest. If the cell shrinks the weights later still, those of the blocks stay."""
    if not run.waiting_weights:
        return
    staying: set[Tensor] = set()
    if any(map(run.has, _SHRUNK_AFTER_DRY_RUN)):
        inside = {module for block in _blocks(run) for module in block.modules()}
        staying = {param for module in inside for param in module.parameters(recurse=False)}
        for module in set(run.model.modules()) - inside:
            staying -= set(module.parameters(recurse=False))
    move_model(run, but=staying)


def move_model(run: Run, but: Iterable[Tensor] = ()) -> None:
    waiting = {id(param) for param in but if param.is_cpu and not nn.parameter.is_lazy(param)}
    if waiting:
        run.model._apply(lambda tensor: tensor if id(tensor) in waiting else tensor.to(run.device))
    else:
        run.model.to(run.device)
    run.waiting_weights = waiting


@contextmanager
def borrowing_device(run: Run, module: nn.Module) -> Iterator[None]:
    """Hold a module's waiting weights on the device for a while."""
    waiting = [param for param in module.parameters() if id(param) in run.waiting_weights]
    originals = [(param, param.data) for param in waiting]
    try:
        for param, data in originals:
            param.data = data.to(run.device)
        yield
    finally:
        for param, data in originals:
            param.grad, param.data = None, data


@contextmanager
def fetching_blocks(run: Run) -> Iterator[None]:
    """For forward passes: a waiting block is on the device while it runs, as under FSDP."""
    running: list[ExitStack] = []

    def fetch(block: nn.Module, inputs: Any) -> None:
        running.append(ExitStack())
        running[-1].enter_context(borrowing_device(run, block))

    with ExitStack() as hooks:
        for block in _blocks(run) if run.waiting_weights else ():
            hooks.enter_context(block.register_forward_pre_hook(fetch, prepend=True))
            hooks.enter_context(
                block.register_forward_hook(lambda *_: running.pop().close(), always_call=True)
            )
        yield


def _blocks(run: Run) -> list[nn.Module]:
    return list(run.workload.blocks or find_blocks(run.model))


@contextmanager
def counting_as_build(run: Run) -> Iterator[None]:
    """Around what a user's own script must do too. Our checks adapt to the memory, and stay out."""
    device = Device(run.device)
    if not device.has_counters:
        yield
        return
    device.empty_cache()
    device.reset_peaks()
    yield
    names = ("build_peak_bytes", "build_reserved_bytes")
    for name, size in zip(names, device.peak_bytes(), strict=True):
        run.build_peaks[name] = max(run.build_peaks.get(name, 0), size)
