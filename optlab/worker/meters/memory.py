"""Peak and activation memory, from the allocator of the device."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from operator import methodcaller

import torch
from torch._C._profiler import RecordScope
from torch.profiler import ProfilerActivity, record_function

from optlab.worker.meters.devices import Device

_MARK = "optlab::"
_REBASE = "rebase"
_SCALAR_SIZES = (1, 2, 4, 8)
_BATCHES_PER_LOG = 64

Resident = Callable[[], int]
"""Counts the bytes of the tensors that are alive between steps. Only a CPU's meter asks."""


@dataclass
class Peaks:
    """What a meter has seen so far, under the names of the stored fields."""

    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    activation_bytes: int | None = None
    eval_peak_bytes: int | None = None
    eval_reserved_bytes: int | None = None
    context_bytes: int | None = None

    def note(self, **seen: int) -> None:
        for name, size in seen.items():
            setattr(self, name, max(getattr(self, name) or 0, size))

    def note_activations(self, levels: list[tuple[str, int]]) -> None:
        for (_, before), (phase, after) in pairwise(levels):
            if phase == "forward":
                self.note(activation_bytes=after - before)


class MemoryMeter:
    """The meter of a device whose allocator keeps no peak, such as MPS. It reports none."""

    def __init__(self) -> None:
        self.peaks = Peaks()

    @contextmanager
    def watching(self, resident: Resident, *, scalars: bool = True) -> Iterator[None]:
        """Count the work inside as training. Enter and leave it with the clock stopped.

        A block keeps each step's loss and the last random state. Without `scalars`, a CPU's peak
        leaves out tensors of those sizes, and so does not depend on the block's length.
        """
        yield

    @contextmanager
    def evaluating(self, resident: Resident, *, last: bool) -> Iterator[None]:
        """Count the work inside as evaluation. No step follows the `last` one."""
        yield

    def next_batch(self) -> None:
        """Called between the batches of an evaluation."""

    def rebase(self) -> None:
        """Say that all that was allocated since watching began is free again.

        A CPU's log misses what other threads free, such as gloo's buffers, and so would drift.
        """

    def mark(self, phase: str) -> None:
        """Called as each phase of an untimed step ends."""

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the harness's own work."""
        yield


class CpuMeter(MemoryMeter):
    """A CPU's allocator keeps no counters, but logs each allocation while the profiler is on.

    Operators are not profiled, and the log is added up only when the clock is stopped.
    """

    _counted_as: str | None = None
    _batches = 0

    @contextmanager
    def watching(self, resident: Resident, *, scalars: bool = True) -> Iterator[None]:
        with self._logging("peak_bytes", resident(), scalars):
            yield

    @contextmanager
    def evaluating(self, resident: Resident, *, last: bool) -> Iterator[None]:
        with self._logging("eval_peak_bytes", resident(), scalars=False):
            yield

    def next_batch(self) -> None:
        self._batches += 1
        if self._batches % _BATCHES_PER_LOG == 0:
            with self.paused():  # which empties the log
                pass

    def rebase(self) -> None:
        if self._counted_as is not None:
            self.mark(_REBASE)

    def mark(self, phase: str) -> None:
        with record_function(_MARK + phase):
            pass

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._counted_as is None:
            yield
            return
        counted_as = self._stop()
        try:
            yield
        finally:
            self._start(counted_as)

    @contextmanager
    def _logging(self, counted_as: str, level: int, scalars: bool) -> Iterator[None]:
        self._level = self._base = level
        self._ignored_sizes = () if scalars else {*_SCALAR_SIZES, torch.get_rng_state().nbytes}
        self._levels: list[tuple[str, int]] = []
        self._start(counted_as)
        try:
            yield
        finally:
            self._stop()
        self.peaks.note_activations(self._levels)

    def _start(self, counted_as: str) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
        # torch.profiler has no way to log allocations without recording every operator too.
        config = torch.autograd.profiler.profile(profile_memory=True).config()
        activities = {ProfilerActivity.CPU}
        torch.autograd._prepare_profiler(config, activities)
        torch.autograd._enable_profiler(config, activities, {RecordScope.USER_SCOPE})  # type: ignore[call-arg]
        self._counted_as = counted_as

    def _stop(self) -> str:
        counted_as, self._counted_as = self._counted_as, None
        assert counted_as is not None
        level = peak = self._level
        events = torch.autograd._disable_profiler().events()
        for event in sorted(events, key=methodcaller("start_ns")):
            size = event.nbytes()  # type: ignore[attr-defined]
            if size and abs(size) not in self._ignored_sizes:
                level += size
                peak = max(peak, level)
            elif not size and event.name() == _MARK + _REBASE:
                level = self._base
            elif not size and (name := event.name()).startswith(_MARK):
                self._levels.append((name.removeprefix(_MARK), level))
        self._level = level
        self.peaks.note(**{counted_as: peak})
        return counted_as


class AcceleratorMeter(MemoryMeter):
    """Reads the caching allocator's counters, which cover every step at no cost.

    Emptying the cache between steps would make a timed step fill it again. So it is emptied
    before the first step, and what a pause adds to it later is subtracted.
    """

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device
        self._training = False
        self._reserved_in_pauses = 0
        self._pausing = False
        self._levels: list[tuple[str, int]] = []

    @contextmanager
    def watching(self, resident: Resident, *, scalars: bool = True) -> Iterator[None]:
        if not self._training:
            self._device.empty_cache()
            self._device.reset_peaks()
            self._training, self._reserved_in_pauses = True, 0
        self._levels = []
        try:
            yield
        finally:
            self._read_peaks()
        self.peaks.note_activations(self._levels)
        self.peaks.context_bytes = self._device.bytes_outside_allocator()

    @contextmanager
    def evaluating(self, resident: Resident, *, last: bool) -> Iterator[None]:
        with self.paused():
            if last:
                self._device.empty_cache()
            self._device.reset_peaks()
            try:
                yield
            finally:
                allocated, reserved = self._device.peak_bytes()
                self.peaks.note(eval_peak_bytes=allocated)
                if last:
                    self.peaks.note(eval_reserved_bytes=reserved)

    def mark(self, phase: str) -> None:
        self._levels.append((phase, self._device.allocated_bytes()))

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._pausing:
            yield
            return
        self._read_peaks()
        self._pausing, before = True, self._reset()
        try:
            yield
        finally:
            self._reserved_in_pauses = max(0, self._reserved_in_pauses + self._reset() - before)
            self._pausing = False

    def _reset(self) -> int:
        """Start new peaks, and return what is reserved now."""
        self._device.reset_peaks()
        return self._device.peak_bytes()[1]

    def _read_peaks(self) -> None:
        if self._training:
            allocated, reserved = self._device.peak_bytes()
            reserved = max(allocated, reserved - self._reserved_in_pauses)
            self.peaks.note(peak_bytes=allocated, reserved_bytes=reserved)


def memory_meter(device: torch.device) -> MemoryMeter:
    if device.type == "cpu":
        return CpuMeter()
    accelerator = Device(device)
    return AcceleratorMeter(accelerator) if accelerator.has_counters else MemoryMeter()
