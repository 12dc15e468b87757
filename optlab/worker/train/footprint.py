"""A run's memory by component, and whether its weights moved."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.nn import Parameter

from optlab.catalog import plugins
from optlab.catalog.traits import Trait
from optlab.schema.result import Evidence, Memory
from optlab.schema.trial import Cell
from optlab.worker.meters.memory import Peaks, memory_meter
from optlab.worker.meters.reachable import reachable_tensors
from optlab.worker.meters.storage import (
    bytes_by_dtype,
    has_storage,
    in_pieces,
    paged_bytes,
    plain_tensors,
    sharing_storage,
    total_bytes,
)
from optlab.worker.train.run import Run

_LARGEST_CONTEXT_BYTES = 4 * 2**30
"""No context with its libraries is this large."""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def count_parameters(params: Iterable[Tensor]) -> int:
    """The number of logical parameters, whether they are packed, sharded or whole."""
    total = 0
    for param in params:
        packed = getattr(getattr(param, "quant_state", None), "shape", None)
        total += torch.Size(packed).numel() if packed else getattr(param, "ds_numel", param.numel())
    return total


def has_steady_memory(cell: Cell) -> bool:
    """Whether all its steps allocate alike, as far as we can know: only of our own code.

    Our models have fixed shapes, and a technique with a recurring cost declares its `period`.
    ZeRO 3 keeps weights gathered only once it has learnt the order of the layers.
    """
    choices = (cell.workload, *cell.choices.values())
    ours = all(not each.target and each.technique not in plugins.installed() for each in choices)
    learns = cell.choices["parallel"].options.get("stage") == 3
    return ours and cell.workload.name != "hf" and not learns


class Footprint:
    """Runs the memory meter over a trial's steps and evaluations."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.meter = memory_meter(run.device)
        self.grad_bytes: int | None = None
        self._data: list[Tensor] | None = None
        self._distributed = run.device.type == "cpu" and run.has(Trait.DISTRIBUTED)
        self._steady = run.device.type == "cpu" and has_steady_memory(run.cell)
        self._period = math.lcm(*(each.period for each in run.treatments.values()))

    def watching(self) -> AbstractContextManager[None]:
        """Around one of the first steps, whose phases end with a call of `mark`."""
        return self.meter.watching(self._resident_bytes)

    def watching_later(self, updates: int, steps: int) -> AbstractContextManager[None]:
        """Around `steps` later steps, which follow this many updates."""
        if not self.may_differ(updates, steps):
            return nullcontext()
        return self.meter.watching(self._resident_bytes, scalars=False)

    def may_differ(self, updates: int, steps: int) -> bool:
        """Whether these steps must be watched, as the first steps may not stand for them."""
        return not self._steady or (self._period > 1 and -updates % self._period < steps)

    def evaluating(self, *, last: bool) -> AbstractContextManager[None]:
        if self._steady and not last:
            return nullcontext()
        return self.meter.evaluating(self._resident_bytes, last=last)

    def between_passes(self) -> None:
        """Before each step of a block, and each batch of an evaluation."""
        if self._distributed:
            self.meter.rebase()

    def mark(self, phase: str) -> None:
        self.meter.mark(phase)
        if phase == "backward":
            self.grad_bytes = max(self.grad_bytes or 0, self._run.updater.gradient_bytes())

    def _resident_bytes(self) -> int:
        run, updater = self._run, self._run.updater
        own = [updater.weight_tensors(), updater.state_tensors()]
        buffers = sum(each.buffer_bytes() for each in run.treatments.values())
        others = self.other_bytes([own, updater.gradients()], updater.optimizers())
        return total_bytes(own) + buffers + others

    def other_bytes(self, counted: Any, *more_roots: Any) -> int:
        """What the workload holds besides its data and the `counted` tensors: a teacher, say."""
        workload = self._run.workload
        data = [workload.train, workload.val]
        roots = [workload.model, workload.loss, workload.metrics, workload.predict]
        held = self._reachable(roots, skip=data)
        if self._data is None and total_bytes(held, without=counted):
            # Once, and only if needed, as a dataset may hold millions of tensors.
            in_data = self._reachable(data, skip=[])
            self._data = sharing_storage(held, [x for x in in_data if not isinstance(x, Parameter)])
        held += self._reachable(more_roots, skip=[*roots, *data])
        return total_bytes(held, without=[counted, self._data])

    def _reachable(self, roots: Iterable[Any], skip: list[Any]) -> list[Tensor]:
        package = str(getattr(self._run.workload.loss, "__module__", "")).partition(".")[0]
        found = plain_tensors(list(reachable_tensors(roots, skip, package)))
        return [each for each in found if each.is_cpu and has_storage(each)]

    def state_dict(self) -> dict[str, int | None]:
        return {"grad_bytes": self.grad_bytes} | asdict(self.meter.peaks)

    def load_state_dict(self, state: dict[str, int | None]) -> None:
        peaks = dict(state)
        self.grad_bytes = peaks.pop("grad_bytes")
        self.meter.peaks = Peaks(**peaks)

    def memory(self) -> Memory:
        run = self._run
        weights, state = run.updater.weight_tensors(), run.updater.state_tensors()
        state_by_dtype = bytes_by_dtype(state, without=weights)
        return Memory(
            parameters=count_parameters(run.model.parameters()),
            trainable_parameters=count_parameters(run.updater.params),
            weight_bytes=total_bytes(weights),
            grad_bytes=self.grad_bytes,
            state_bytes=sum(state_by_dtype.values()),
            state_bytes_by_dtype=state_by_dtype,
            **self.metered(paged_bytes(state) if run.device.type != "cpu" else 0),
        )

    def metered(self, outside_bytes: int) -> dict[str, Any]:
        """The meter's fields of Memory, given the cell's bytes that the allocator does not see."""
        found = asdict(self.meter.peaks) | self._run.build_peaks
        for key in ("peak_bytes", "eval_peak_bytes"):
            found[key] = found[key] and found[key] + outside_bytes
        if found["context_bytes"] is not None:
            found["context_bytes"] = self._own_context(found["context_bytes"], outside_bytes)
        return found | {"rss_bytes": psutil.Process().memory_info().rss}

    def _own_context(self, reported: int, outside_bytes: int) -> int | None:
        """The driver reports all processes together."""
        others, notes = self._run.other_processes_bytes, self._run.recorder.notes
        if not 0 <= reported - others <= _LARGEST_CONTEXT_BYTES + outside_bytes:
            notes.append("Other processes used the device, so the CUDA context was not measured.")
            return None
        if others:
            notes.append("Other processes held memory on the device, so context_bytes is rough.")
        return reported - others


def checksums(run: Run) -> list[int]:
    """A checksum of each trainable tensor's bits."""
    return [sum(map(checksum, plain_tensors(param))) for param in run.updater.trained_tensors()]


def checksum(tensor: Tensor) -> int:
    bits = tensor.detach().view(_INTEGERS[tensor.element_size()])
    # A sum first widens all that it is given to 64 bits.
    return int(sum(piece.sum(dtype=torch.int64) for piece in in_pieces(bits)))


def movement(run: Run, before: list[int]) -> Evidence:
    changed = [float(old != new) for old, new in zip(before, checksums(run), strict=True)]
    moved, total = int(sum(run.ranks.max(changed))), len(changed)
    if 0 < moved < total:
        run.recorder.notes.append(f"{total - moved} of {total} trainable tensors never changed.")
    return Evidence(
        technique="training",
        claim="the trainable weights to move",
        observed=f"{moved} of {total} tensors changed",
        holds=moved > 0,
    )
