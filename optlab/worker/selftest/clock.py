"""The clock against known work.

The reference shares nothing with it: another system clock, and reading a result back in place of
synchronising. Both time the same work at once, so a busy machine slows them alike.
"""

import math
from collections.abc import Callable, Iterator
from time import monotonic, sleep

import torch

from optlab.schema.selftest import CheckOutcome, judged
from optlab.worker.meters.clock import Clock, seconds_of
from optlab.worker.meters.devices import Device

_PRODUCT_SECONDS, _WORK_SECONDS = 0.002, 0.04
_SIDES = (256, 512, 1024, 2048, 4096, 8192)
_TOLERANCE = 0.05
_ATTEMPTS = 5
"""The scheduler can stall the host between two readings. A faulty clock misses every time."""


class MatrixWork:
    """Products that keep the device busy for much longer than the host takes to queue them."""

    def __init__(self, device: torch.device) -> None:
        self._count = 1
        for side in _SIDES:
            self._matrix = torch.randn(side, side, device=device)
            self._product = torch.empty_like(self._matrix)
            each = min(_wall_seconds(self.launch, self.read_back) for _ in range(3))
            if each >= _PRODUCT_SECONDS:
                break
        self._count = math.ceil(_WORK_SECONDS / each)

    def launch(self) -> None:
        for _ in range(self._count):
            torch.mm(self._matrix, self._matrix, out=self._product)

    def read_back(self) -> None:
        self._product[0, 0].item()


def check_clock(device: torch.device) -> CheckOutcome:
    work = MatrixWork(device)
    for _ in range(_ATTEMPTS):
        pairs = list(_readings(device, work))
        faults = [
            f"{what} took {1e3 * true:.1f} ms, and the clock read {1e3 * read:.1f} ms"
            for what, read, true in pairs
            if not abs(read - true) <= _TOLERANCE * true
        ]
        if not faults:
            break
    worst = max(abs(read / true - 1) for _, read, true in pairs)
    return judged(faults, f"{len(pairs)} timings within {worst:.1%} of an independent clock")


def _readings(device: torch.device, work: MatrixWork) -> Iterator[tuple[str, float, float]]:
    """What was timed, the clock's seconds, and the true ones."""
    has_phases = Device(device).has_events or not Device(device).has_queue

    # Work is still queued when this clock starts, pauses, resumes and stops.
    clock = Clock(device)
    work.launch()
    clock.start()
    work.read_back()
    true = _wall_seconds(work.launch, lambda: clock.mark("forward"))
    since = monotonic()
    with clock.paused():
        work.read_back()
        true += monotonic() - since
        work.launch()
    work.read_back()
    true += _wall_seconds(
        work.launch, lambda: clock.mark("backward"), lambda: clock.stop(2), work.read_back
    )
    yield "a step of queued work around a pause", clock.step_seconds() or 0.0, true / 2
    if has_phases:
        yield "the sum of its phases", sum(clock.phases.values()), true

    clock, phases = Clock(device), {}
    clock.start()
    phases["data"] = _wall_seconds(lambda: sleep(_WORK_SECONDS))
    clock.mark("data")
    phases["forward"] = _wall_seconds(work.launch, work.launch, work.read_back)
    clock.mark("forward")
    clock.stop(1)
    yield "a step that also sleeps", clock.step_seconds() or 0.0, sum(phases.values())
    for phase in phases if has_phases else ():
        yield f"its {phase} phase", clock.phases[phase], phases[phase]

    since = monotonic()
    read = seconds_of(work.launch, device)
    work.read_back()
    yield "one call", read, monotonic() - since


def _wall_seconds(*calls: Callable[[], object]) -> float:
    since = monotonic()
    for call in calls:
        call()
    return monotonic() - since
