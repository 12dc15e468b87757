"""Dry runs on the first batch. They restore the random state, the buffers and the modes."""

import gc
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from optlab.errors import InvalidError
from optlab.nn.modes import keeping_modes
from optlab.worker.meters.devices import Device, keeping_random_state
from optlab.worker.meters.flops import FlopCount, count_values
from optlab.worker.meters.matmuls import MatmulWatch
from optlab.worker.process.outcome import is_out_of_memory
from optlab.worker.train.dtypes import choose_casts
from optlab.worker.train.placement import fetching_blocks, move_model
from optlab.worker.train.run import Run, map_tensors

T = TypeVar("T")


@contextmanager
def preserving_state(run: Run) -> Iterator[None]:
    """Afterwards restore the random state, the modules' modes and their buffers."""
    saved = {name: buffer.to("cpu", copy=True) for name, buffer in run.model.named_buffers()}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with keeping_random_state(run.device), keeping_modes(run.model):
            yield
    finally:  # a checkpoint may follow an evaluation that was cut short
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        with torch.no_grad():
            for name, buffer in run.model.named_buffers():
                if name in saved and saved[name].shape == buffer.shape:
                    buffer.copy_(saved[name])


def first_batch(run: Run, samples: int | None = None) -> Any:
    """The first training batch, or its first samples, on the device.

    Call it inside `preserving_state`.
    """
    batch, size = run.feed.first().data, run.cell.train.batch_size
    if samples is not None and samples < size:
        batch = map_tensors(lambda path, x: x[:samples] if x.shape[:1] == (size,) else x, batch)
    choose_casts(run, batch)
    return run.place(batch)


def on_what_fits(run: Run, check: Callable[[Any], T]) -> T:
    """Run an eager check on as much of the first batch as fits, and restore the state.

    A compiled step may need far less memory than an eager one, and no check may make it `oom`.
    """
    shortage = None
    while True:
        try:
            with preserving_state(run), run.eagerly():
                return check(first_batch(run, run.eager_samples))
        except Exception as error:
            if is_out_of_memory(error) and run.eager_samples > 1:
                shortage = str(error)
            elif shortage is None or is_out_of_memory(error):
                raise
            else:  # Not every batch can be cut, and BatchNorm refuses a single sample.
                raise torch.OutOfMemoryError(shortage) from error
        run.eager_samples //= 2
        release_failed_pass(run)


def release_failed_pass(run: Run) -> None:
    """Call it outside the `except` clause, whose traceback holds the pass's tensors."""
    run.model.zero_grad(set_to_none=True)
    gc.collect()
    Device(run.device).empty_cache()


def without_backward(run: Run, check: Callable[[Any], T]) -> T:
    """`on_what_fits`, for a forward pass alone.

    On an accelerator it keeps no activations, and the blocks that wait in host memory are fetched
    in turn.
    """

    def sparingly(batch: Any) -> T:
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda gone: gone):
            return check(batch)

    if run.device != torch.device("cpu"):
        try:
            with fetching_blocks(run):
                return on_what_fits(run, sparingly)
        except Exception as error:
            if is_out_of_memory(error):
                raise
        # Its loss may take gradients itself, or read a block's weights outside that block.
        release_failed_pass(run)
        move_model(run)
    return on_what_fits(run, check)


def forward_pass(run: Run, batch: Any) -> Tensor:
    """The objective's value as a step would compute it, before any distribution."""
    with torch.set_grad_enabled(run.trains), run.entering("forward_context"):
        return run.objective(batch)


def dry_run(run: Run) -> None:
    """One eager forward pass, in which treatments record which operators run."""

    def watched_pass(batch: Any) -> Tensor:
        run.matmuls = MatmulWatch()
        values, count = count_values(batch), FlopCount(run.model, backward=run.trains)
        with run.entering("watch_dry_run"), run.matmuls, count.counting():
            output = forward_pass(run, batch)
        run.flops_per_value = count.flops / values if values else 0.0
        return output

    output = without_backward(run, watched_pass)
    if run.trains:
        if not isinstance(output, Tensor) or output.numel() != 1:
            found = (
                f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else repr(type(output))
            )
            raise InvalidError(f"the workload's loss must be one number in a tensor, not {found}")
        if not output.requires_grad:
            raise InvalidError("the workload's loss does not depend on any trainable weight")
    run.eager_output = output.detach().cpu()
