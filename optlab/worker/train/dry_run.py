"""Dry runs on the first batch. They restore the random state, the buffers and the modes."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optlab.errors import InvalidError
from optlab.worker.meters.devices import keeping_random_state
from optlab.worker.meters.flops import FlopCount, count_values
from optlab.worker.meters.matmuls import MatmulWatch
from optlab.worker.train.dtypes import choose_casts
from optlab.worker.train.modes import keeping_modes
from optlab.worker.train.run import Run


@contextmanager
def preserving_state(run: Run) -> Iterator[None]:
    """Afterwards restore the random state, the modules' modes and their buffers."""
    saved = {name: buffer.clone() for name, buffer in run.model.named_buffers()}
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


def first_batch(run: Run) -> Any:
    """The first training batch, on the device. Call it inside `preserving_state`."""
    batch = run.feed.first().data
    choose_casts(run, batch)
    return run.place(batch)


def forward_pass(run: Run, batch: Any) -> Tensor:
    """The objective's value as a step would compute it, before any distribution."""
    with torch.set_grad_enabled(run.trains), run.entering("forward_context"):
        return run.objective(batch)


def dry_run(run: Run) -> None:
    """One eager forward pass, in which treatments record which operators run."""
    run.matmuls = MatmulWatch()
    with preserving_state(run), run.eagerly(), run.context.watching_workload():
        batch = first_batch(run)
        values, count = count_values(batch), FlopCount(run.model, backward=run.trains)
        with run.entering("watch_dry_run"), run.matmuls, count.counting():
            output = forward_pass(run, batch)
        run.flops_per_value = count.flops / values if values else 0.0
    if run.trains:
        if not isinstance(output, Tensor) or output.numel() != 1:
            found = (
                f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else repr(type(output))
            )
            raise InvalidError(f"the workload's loss must be one number in a tensor, not {found}")
        if not output.requires_grad:
            raise InvalidError("the workload's loss does not depend on any trainable weight")
    run.eager_output = output.detach()
