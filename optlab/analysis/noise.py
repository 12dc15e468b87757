"""Noise, from the baseline's control trials and from the scatter of timed blocks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median

from optlab.analysis.entry import Entry, log_time


@dataclass(frozen=True)
class Noise:
    """Both are differences of log times, which are about equal to relative differences."""

    control: float | None
    """The root mean square gap between control trials and the trials that they repeat."""
    blocks: float | None
    """The gap that the scatter inside two typical trials would leave between them."""

    @property
    def level(self) -> float:
        return max(self.control or 0.0, self.blocks or 0.0)

    def describe(self) -> str:
        share = f"{math.expm1(self.level):.1%}"
        if self.control is not None and self.control == self.level:
            return f"the baseline, timed against itself, differed by {share}"
        return f"step times scattered enough to move a gap by {share}"


def measure_noise(entries: Iterable[Entry]) -> Noise:
    gaps, errors = [], []
    for entry in filter(lambda entry: entry.ok, entries):
        first = entry.log_times
        gaps += [
            log_time(control) - first[control.seed]
            for control in entry.controls
            if control.status == "ok" and control.step_seconds and control.seed in first
        ]
        errors += [sample.scatter.robust_error for sample in entry.samples if sample.scatter]
    return Noise(
        control=math.sqrt(fmean(gap**2 for gap in gaps)) if gaps else None,
        blocks=math.sqrt(2) * median(errors) if errors else None,
    )


def rerun_deviation(entries: Iterable[Entry]) -> float:
    """The root mean square gap in loss between control trials and the trials that they repeat."""
    gaps = [
        control.val_loss - entry.losses[control.seed]
        for entry in entries
        for control in entry.controls
        if control.status == "ok" and control.val_loss is not None and control.seed in entry.losses
    ]
    return math.sqrt(fmean(gap**2 for gap in gaps)) if gaps else 0.0
