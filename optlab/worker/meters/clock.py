"""Timing steps on a device that works through a queue."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from optlab.worker.meters.devices import synchronize

_PAUSE = "pause"


class Clock:
    """Times blocks of steps between two synchronisations, and the phases of each step.

    Within a block nothing waits for the device: on an accelerator, a phase ends with an event
    that is read once the block is over.
    """

    def __init__(
        self,
        device: torch.device,
        now: Callable[[], float] = time.perf_counter,
        wait: Callable[[torch.device], None] = synchronize,
    ) -> None:
        self.blocks: list[tuple[int, float]] = []
        self.steps = 0
        self.phases: defaultdict[str, float] = defaultdict(float)
        self._device, self._now, self._wait = device, now, wait
        self._queued = device.type != "cpu"
        # Timing events of other accelerators can stall their queues, so these get no shares.
        self._marking = device.type in ("cpu", "cuda")
        self._marks: list[tuple[str, Any]] = []
        self._started = self._paused = 0.0

    def start(self) -> None:
        self._wait(self._device)
        self._marks, self._paused = [], 0.0
        self._started = self._now()
        self.mark(_PAUSE)

    def mark(self, phase: str) -> None:
        """The time since the last mark was spent in this phase."""
        if not self._queued:
            self._marks.append((phase, self._now()))
        elif self._marking:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append((phase, event))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the harness's own work. Enter it right after a mark."""
        self._wait(self._device)
        since = self._now()
        yield
        self._wait(self._device)
        self.mark(_PAUSE)
        self._paused += self._now() - since

    def stop(self, steps: int) -> None:
        self._wait(self._device)
        self.steps += steps
        self.blocks.append((steps, self._now() - self._started - self._paused))
        for (_, before), (phase, after) in zip(self._marks, self._marks[1:], strict=False):
            if phase != _PAUSE:
                spent = before.elapsed_time(after) / 1e3 if self._queued else after - before
                self.phases[phase] += spent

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
    synchronize(device)
    started = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - started
