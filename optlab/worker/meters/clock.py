"""Timing steps on a device that works through a queue."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from optlab.schema.result import Timing
from optlab.worker.meters.devices import Device

_PAUSE = "pause"
_LAST_PHASE = "optimizer"
_EMPTY_QUEUE = 0.1
"""The device has caught up with the host if it is behind by less than this share of a phase."""
_MOST_BLOCKS = 100


class _Mark(NamedTuple):
    phase: str
    host_time: float
    event: Any


class Clock:
    """Times blocks of steps between two synchronisations, and the phases of each step.

    Within a block nothing waits for the device: on an accelerator, a phase ends with an event
    that is read once the block is over.
    """

    def __init__(self, device: torch.device, now: Callable[[], float] | None = None) -> None:
        self.blocks: list[tuple[int, float]] = []
        self.steps = 0
        self.phases: defaultdict[str, float] = defaultdict(float)
        self._host: defaultdict[str, float] = defaultdict(float)
        """Sums of what shows whether the host keeps up with the device."""
        self._device, self._now = Device(device), now or time.perf_counter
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
        if device.has_queue:
            self._read_enqueue_time()
        behind = 0.0
        for before, after in pairwise(self._marks):
            host_seconds = after.host_time - before.host_time
            if after.phase == _PAUSE:
                behind = 0.0
            elif device.has_events:
                seconds = device.seconds_between(before.event, after.event)
                self.phases[after.phase] += seconds
                behind += seconds - host_seconds
                self._host["waiting"] += seconds * (behind < _EMPTY_QUEUE * seconds)
            elif not device.has_queue:
                self.phases[after.phase] += host_seconds

    def _read_enqueue_time(self) -> None:
        """From a block's first step. Later ones may find the queue full, and wait to launch."""
        data = 0.0
        for before, after in pairwise(self._marks):
            if after.phase == _PAUSE:
                return
            data += (after.host_time - before.host_time) * (after.phase == "data")
            if after.phase == _LAST_PHASE:
                self._host["steps"] += 1
                self._host["enqueue"] += after.host_time - self._marks[0].host_time
                self._host["data"] += data
                return

    def keep_whole(self, period: int) -> None:
        """Drop an unfinished period before a gap, in which its periodic cost might fall unseen."""
        while self.steps % period:
            self.steps -= self.blocks.pop()[0]

    def state_dict(self) -> dict[str, Any]:
        return {"blocks": self.blocks, "phases": dict(self.phases), "host": dict(self._host)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.blocks, self.phases = state["blocks"], defaultdict(float, state["phases"])
        self._host = defaultdict(float, state.get("host", {}))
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

    def host_figures(self) -> dict[str, Any]:
        """The fields of Timing that show whether an accelerator waits for the host."""
        host, total = self._host, sum(self.phases.values())
        found = {}
        if steps := host["steps"]:
            found["enqueue_seconds"] = host["enqueue"] / steps
            found["host_data_seconds"] = host["data"] / steps
        if self._device.has_events and total:
            found["host_bound_share"] = host["waiting"] / total
        return found


class CallTime(NamedTuple):
    enqueue_seconds: float
    """Until the call returned."""
    seconds: float
    """Until the work that it queued was done."""


def time_call(work: Callable[[], object], device: torch.device) -> CallTime:
    wait = Device(device).synchronize
    wait()
    started = time.perf_counter()
    work()
    returned = time.perf_counter()
    wait()
    return CallTime(returned - started, time.perf_counter() - started)


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """How long one call takes, queued work included."""
    return time_call(work, device).seconds


def timing_of(
    timed: Sequence[float], untimed: Sequence[float], samples: int, tokens: float | None = None
) -> Timing:
    """From the seconds of each call. Neighbours are joined into blocks, to keep results small."""
    size = math.ceil(len(timed) / _MOST_BLOCKS)
    blocks = [timed[start : start + size] for start in range(0, len(timed), size)]
    return Timing(
        step_seconds=sum(timed) / len(timed),
        samples_per_step=samples,
        tokens_per_step=tokens,
        blocks=[(len(block), sum(block)) for block in blocks],
        untimed_steps=len(untimed),
        untimed_seconds=sum(untimed),
    )
