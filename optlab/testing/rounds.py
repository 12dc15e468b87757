"""Passing trials' measurements to pytest-benchmark, as its rounds and `extra_info`."""

import math
import statistics
from itertools import accumulate
from typing import Any

import numpy as np

from optlab.schema.result import Result, Timing


class TrialTimer:
    """A pytest-benchmark timer that replays the times that a trial measured.

    A trial runs in its own process, so a timer in this one cannot time its steps.
    """

    def __init__(self) -> None:
        self.__name__ = "optlab"
        self._now = 0.0

    def __call__(self) -> float:
        return self._now

    def report(self, benchmark: Any, rounds: list[float]) -> None:
        waiting = iter(rounds)

        def reset() -> None:
            self._now = 0.0

        def advance() -> None:
            self._now = next(waiting, 0.0)  # a profiler asks for further calls, which are not timed

        benchmark.pedantic(advance, setup=reset, rounds=len(rounds))


def rounds_of(timings: list[Timing]) -> list[float]:
    """Step times over equal slices of each trial, so that their mean is `step_seconds`.

    There are no more rounds than clock readings, which would overstate how steady the speed is.
    """
    counted = [_counted_blocks(timing) for timing in timings]
    count = min(map(len, counted))
    rounds: list[float] = []
    for blocks in counted:
        steps, seconds = np.cumsum([(0, 0.0), *blocks], axis=0).T
        ends = np.interp(np.linspace(0, steps[-1], count + 1), steps, seconds)
        rounds += (np.diff(ends) * count / steps[-1]).tolist()
    return rounds


def _counted_blocks(timing: Timing) -> list[tuple[int, float]]:
    """The timed blocks in `step_seconds`, which leaves out an incomplete last period."""
    assert timing.step_seconds
    totals = list(accumulate(timing.blocks, lambda a, b: (a[0] + b[0], a[1] + b[1])))
    for end, (steps, seconds) in reversed(list(enumerate(totals, 1))):
        if math.isclose(seconds / steps, timing.step_seconds):
            return timing.blocks[:end]
    return [(1, timing.step_seconds)]


def extra_info(results: list[Result]) -> dict[str, Any]:
    """A cell's row keys. Bytes are the largest of its seeds, and other figures their mean."""
    first = results[0]
    cell, timing = first.trial.cell, first.timing
    assert timing
    info = {
        "label": cell.label,
        "workload": cell.workload.label,
        **{axis: choice.name for axis, choice in cell.choices.items()},
        **cell.train.axis_values(),
        "measure": cell.measure.name,
        "device": cell.device,
        "hardware": first.host.hardware if first.host else None,
        "emulated": first.emulated,
        "lr": first.lr,
        "samples_per_step": timing.samples_per_step,
        "tokens_per_step": timing.tokens_per_step,
        "notes": first.notes,
    }
    memories = [
        each.memory.model_dump(exclude={"state_bytes_by_dtype"}) for each in results if each.memory
    ]
    for tables, join in (([each.figures for each in results], statistics.fmean), (memories, max)):
        for key in tables[0] if tables else ():
            known = [value for table in tables if (value := table.get(key)) is not None]
            info[key] = join(known) if known else None
    return info
