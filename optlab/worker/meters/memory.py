"""Peak and activation memory, from the allocator of the device."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from optlab.worker.meters.devices import Device

_MARK = "optlab::"


class MemoryMeter:
    """Watches untimed steps. A step calls `mark` as each of its phases ends."""

    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    activation_bytes: int | None = None

    @contextmanager
    def watching(self, resident_bytes: int) -> Iterator[None]:
        """Watch one step, which starts with this many bytes of weights and state."""
        yield

    def mark(self, phase: str) -> None:
        pass

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out evaluation and the harness's own work."""
        yield

    def _note_levels(self, levels: list[tuple[str, int]]) -> None:
        for (_, before), (phase, after) in pairwise(levels):
            if phase == "forward":
                self.activation_bytes = max(self.activation_bytes or 0, after - before)


class CpuMeter(MemoryMeter):
    """Adds up the allocator's events, which only the profiler can see."""

    @contextmanager
    def watching(self, resident_bytes: int) -> Iterator[None]:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            yield
        assert profiler.profiler is not None
        events = profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
        named = [(event.start_ns(), name, event) for event in events if (name := event.name())]
        level = peak = resident_bytes
        levels = []
        for _, name, event in sorted(named, key=lambda each: each[0]):
            if name == "[memory]":
                level += event.nbytes()
                peak = max(peak, level)
            elif name.startswith(_MARK):
                levels.append((name.removeprefix(_MARK), level))
        self.peak_bytes = max(self.peak_bytes or 0, peak)
        self._note_levels(levels)

    def mark(self, phase: str) -> None:
        with record_function(_MARK + phase):
            pass


class AcceleratorMeter(MemoryMeter):
    """Reads the caching allocator's counters, whose peak covers the timed steps too."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._levels: list[tuple[str, int]] = []
        device.reset_peaks()

    @contextmanager
    def watching(self, resident_bytes: int) -> Iterator[None]:
        self._levels = []
        yield
        self._note_levels(self._levels)
        self._read_peaks()

    def mark(self, phase: str) -> None:
        self._levels.append((phase, self._device.allocated_bytes()))

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._read_peaks()
        yield
        self._device.reset_peaks()

    def _read_peaks(self) -> None:
        allocated, reserved = self._device.peak_bytes()
        self.peak_bytes = max(self.peak_bytes or 0, allocated)
        self.reserved_bytes = max(self.reserved_bytes or 0, reserved)


def memory_meter(device: torch.device) -> MemoryMeter:
    """A device whose allocator keeps no peak (MPS) gets a meter that reports none."""
    if device.type == "cpu":
        return CpuMeter()
    accelerator = Device(device)
    return AcceleratorMeter(accelerator) if accelerator.has_counters else MemoryMeter()
