"""A run's memory by component, and whether its weights moved."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor

from optlab.schema.result import Evidence, Memory
from optlab.worker.meters.memory import memory_meter
from optlab.worker.meters.storage import bytes_by_dtype, paged_bytes, plain_tensors, total_bytes
from optlab.worker.train.run import Run

_METERED = ("peak_bytes", "reserved_bytes", "activation_bytes")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def count_parameters(params: Iterable[Tensor]) -> int:
    """The number of logical parameters, whether they are packed, sharded or whole."""
    total = 0
    for param in params:
        packed = getattr(getattr(param, "quant_state", None), "shape", None)
        total += torch.Size(packed).numel() if packed else getattr(param, "ds_numel", param.numel())
    return total


class Footprint:
    """Measures memory in untimed steps, through the same `mark` calls as the clock."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.meter = memory_meter(run.device)
        self.grad_bytes: int | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        updater = self._run.updater
        resident = total_bytes([updater.weight_tensors(), updater.state_tensors()])
        resident += sum(each.buffer_bytes() for each in self._run.treatments.values())
        with self.meter.watching(resident):
            yield

    def mark(self, phase: str) -> None:
        self.meter.mark(phase)
        if phase == "backward":
            self.grad_bytes = max(self.grad_bytes or 0, self._run.updater.gradient_bytes())

    def state_dict(self) -> dict[str, int | None]:
        return {"grad_bytes": self.grad_bytes} | {key: getattr(self.meter, key) for key in _METERED}

    def load_state_dict(self, state: dict[str, int | None]) -> None:
        self.grad_bytes = state["grad_bytes"]
        for key in _METERED:
            setattr(self.meter, key, state[key])

    def memory(self) -> Memory:
        run, meter = self._run, self.meter
        weights, state = run.updater.weight_tensors(), run.updater.state_tensors()
        state_by_dtype = bytes_by_dtype(state, without=weights)
        peak = meter.peak_bytes
        if peak is not None and run.device.type != "cpu":
            peak += paged_bytes(state)
        return Memory(
            parameters=count_parameters(run.model.parameters()),
            trainable_parameters=count_parameters(run.updater.params),
            weight_bytes=total_bytes(weights),
            grad_bytes=self.grad_bytes,
            state_bytes=sum(state_by_dtype.values()),
            state_bytes_by_dtype=state_by_dtype,
            activation_bytes=meter.activation_bytes,
            peak_bytes=peak,
            reserved_bytes=meter.reserved_bytes,
            rss_bytes=psutil.Process().memory_info().rss,
        )


def checksums(run: Run) -> list[int]:
    """For each trainable tensor, a number that changes when its bits do."""
    return [sum(map(checksum, plain_tensors(param))) for param in run.updater.trained_tensors()]


def checksum(tensor: Tensor) -> int:
    return int(tensor.detach().view(_INTEGERS[tensor.element_size()]).sum(dtype=torch.int64))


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
