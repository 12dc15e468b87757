"""One optimizer step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import Tensor

from optlab.worker.meters.flops import count_values
from optlab.worker.train.batches import MicroBatch
from optlab.worker.train.prefetch import Prefetcher
from optlab.worker.train.run import Run

Pause = Callable[[], AbstractContextManager[object]]

WATCHED_UPDATES = 2
"""Optimizer state is created in the first update, so the peak shows only in the second."""
MOST_SKIPS_IN_A_ROW = 50


@dataclass
class StepOutput:
    """A step's outputs. Tensors stay on the device, to avoid a synchronisation."""

    loss: Tensor
    applied: bool | Tensor
    tokens: int
    values: int
    """In the tensors of its batches."""
    grad_norm: Tensor | float | None


def take_step(
    run: Run,
    batches: Iterator[MicroBatch],
    mark: Callable[[str], None],
    inspect: Pause | None = None,
) -> StepOutput:
    """Run one step. `mark` is called after each phase; `inspect` pauses the meters."""
    updater = run.updater
    micro_batches = [next(batches) for _ in range(run.cell.train.accumulation)]
    total: float = sum(batch.count for batch in micro_batches)
    if run.workload.count:
        # Ranks average their gradients, so each divides by the mean of their counts.
        [total] = run.ranks.mean([total])
    loss = _passes(run, micro_batches, total, mark)
    if isinstance(batches, Prefetcher):
        batches.fetch_ahead(len(micro_batches))  # before an update that may wait for the device
        mark("data")

    grad_norm = None
    if inspect:
        with inspect():
            grad_norm = None if updater.clip else updater.gradient_norm()
            for treatment in run.treatments.values():
                treatment.before_inspected_update()
    run.updating = True
    applied = updater.step_after(loss, lambda: _passes(run, micro_batches, total, lambda _: None))
    mark("optimizer")
    if inspect and applied is not False:
        with inspect():
            for treatment in run.treatments.values() if applied else ():
                treatment.after_inspected_update()
    return StepOutput(
        loss=loss,
        applied=applied,
        tokens=sum(batch.tokens for batch in micro_batches),
        values=sum(count_values(batch.data) for batch in micro_batches),
        grad_norm=updater.clipped_norm if updater.clip else grad_norm,
    )


def _passes(
    run: Run, micro_batches: list[MicroBatch], total: float, mark: Callable[[str], None]
) -> Tensor:
    """Forward and backward over a step's micro-batches. Returns their mean loss."""
    losses = []
    for batch in micro_batches:
        last = batch is micro_batches[-1]
        data = run.place(batch.data)
        mark("data")
        with run.entering("micro_batch_context", last):
            with run.entering("forward_context"):
                loss = run.forward(data)
            if batch.count != total:
                loss = loss.float() * (batch.count / total)
            mark("forward")
            run.updating |= run.updater.steps_in_backward
            run.updater.backward(loss, last)
        # A copy, because a CUDA graph writes each replay's loss to the same memory.
        losses.append(loss.detach().clone())
        del loss, data
        mark("backward")
    return sum(losses[1:], losses[0])
