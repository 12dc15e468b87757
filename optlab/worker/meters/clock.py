"""Timing steps on a device that works through a queue."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from optlab.worker.meters.devices import Device

_PAUSE = "pause"


class _Mark(NamedTuple):
    phase: str
    host_time: float
    event: Any


class Clock:
    """Times blocks of steps between two synchronisations, and the phases of each step.

    Within a block nothing waits for the device: on an accelerator, a phase ends with an event
    that is read once the block is over.
    """

    def __init__(self, device: torch.device, now: Callable[[], float] = time.perf_counter) -> None:
        self.blocks: list[tuple[int, float]] = []
        self.steps = 0
        self.phases: defaultdict[str, float] = defaultdict(float)
        self._device, self._now = Device(device), now
        self._marks: list[_Mark] = []
        self._started = self._paused = 0.0

    def start(self) -> None:
        self._device.synchronize()
        self._marks, self._paused = [], 0.0
        self._started = self._now()
        self.mark(_PAUSE)

    def mark(self, phase: str) -> None:
        """The time since the last mark was spent in this phase."""
        event = self._device.record_event() if self._device.has_events else None
        self._marks.append(_Mark(phase, self._now(), event))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the harness's own work. Enter it right after a mark."""
        self._device.synchronize()
        since = self._now()
        yield
        self._device.synchronize()
        self.mark(_PAUSE)
        self._paused += self._now() - since

    def stop(self, steps: int) -> None:
        device = self._device
        device.synchronize()
        self.steps += steps
        self.blocks.append((steps, self._now() - self._started - self._paused))
        for before, after in pairwise(self._marks):
            if after.phase == _PAUSE:
                continue
            if device.has_events:
                self.phases[after.phase] += device.seconds_between(before.event, after.event)
            elif not device.has_queue:
                self.phases[after.phase] += after.host_time - before.host_time

    def keep_whole(self, period: int) -> None:
        """Drop an unfinished period before a gap, in which its periodic cost might fall unseen."""
        while self.steps % period:
            self.steps -= self.blocks.pop()[0]

    def state_dict(self) -> dict[str, Any]:
        return {"blocks": self.blocks, "phases": dict(self.phases)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.blocks, self.phases = state["blocks"], defaultdict(float, state["phases"])
        self.steps = sum(count for count, _ in self.blocks)

    def step_seconds(self, period: int = 1) -> float | None:
        """Mean seconds a step, over whole periods of a periodic cost if there was time for one."""
        steps, seconds, whole = 0, 0.0, None
        for count, spent in self.blocks:
            steps, seconds = steps + count, seconds + spent
            if steps % period == 0:
                whole = seconds / steps
        return whole if whole is not None or not steps else seconds / steps

    def shares(self) -> dict[str, float]:
        total = sum(self.phases.values())
        return {phase: spent / total for phase, spent in self.phases.items()} if total else {}


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """How long one call takes, queued work included."""
    wait = Device(device).synchronize
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started
