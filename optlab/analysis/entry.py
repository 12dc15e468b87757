"""One line of a report: a cell, with its trials on one kind of hardware."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optlab.analysis.sample import Curve, Sample
from optlab.analysis.settings import hidden_results_note
from optlab.schema.result import RunRecord, Tuning
from optlab.schema.settings import MinEffect
from optlab.schema.trial import Cell

Row = dict[str, Any]
REFUSED = ("invalid", "unavailable")
_NUMBER = re.compile(r"(?<!\S)(\d+(?:[.,]\d+)*%?)(?=[.,]?(?:\s|$))")


class Band(NamedTuple):
    """A curve's mean over seeds, with the lowest and highest seed at each step."""

    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def curve(self) -> Curve:
        return Curve(self.steps, self.mean)


@dataclass(kw_only=True, eq=False)
class Entry:
    label: str
    id: str
    group: str
    slot: tuple[str, ...]
    """Identifies the same cell in another folder, even after its code or libraries changed."""
    source: str
    names: dict[str, str | None]
    """The row keys that say what ran: workload, measure, device and the axes."""
    cell: Cell | None = None
    """None for a benchmark of pytest-benchmark."""
    hardware: str | None = None
    samples: list[Sample] = field(default_factory=list)
    """By seed. Empty for a cell that was asked for and has not run."""
    controls: list[Sample] = field(default_factory=list)
    missing_seeds: int = 0
    min_effect: MinEffect = field(default_factory=MinEffect)
    tuning: Tuning | None = None
    run: RunRecord | None = None
    """The latest run that asked for it."""
    run_path: Path | None = None
    changed_inputs: list[str] = field(default_factory=list)
    """Files that it read, and that later trials of its group found changed."""
    replaces: list[Cell] = field(default_factory=list)
    """Earlier forms of the cell, whose results are in the folder and not in the report."""
    row: Row = field(default_factory=dict)

    @property
    def status(self) -> str:
        failures = Counter(s.status for s in self.samples if s.status != "ok")
        if failures:
            return failures.most_common(1)[0][0]
        return "ok" if self.samples else "not run"

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def interrupted(self) -> bool:
        """Whether it is not ok only because trials were stopped, which the next run repeats."""
        failed = [sample for sample in self.samples if sample.status != "ok"]
        return bool(failed) and all(sample.stopped_from_outside for sample in failed)

    @property
    def comparable(self) -> bool:
        return self.ok and not self.changed_inputs

    @property
    def seeds(self) -> set[int | None]:
        return {sample.seed for sample in self.samples}

    @property
    def reason(self) -> str | None:
        status = self.status
        failed = [s for s in self.samples if s.status == status != "ok"]
        if not failed:
            return None
        if len(self.samples) == 1 or (status in REFUSED and len(failed) == len(self.samples)):
            return failed[0].reason
        count = f"{len(failed)} of {len(self.samples)} seeds"
        return f"{count}: {failed[0].reason}" if failed[0].reason else count

    @property
    def emulated(self) -> bool:
        return any(sample.emulated for sample in self.samples)

    @property
    def notes(self) -> list[str]:
        notes = list(_merged(note for sample in self.samples for note in sample.notes))
        if self.cell and self.replaces:
            notes.append(hidden_results_note(self.cell, self.replaces))
        return notes

    @property
    def losses(self) -> dict[int | None, float]:
        return {s.seed: s.val_loss for s in self.samples if s.val_loss is not None}

    @property
    def log_times(self) -> dict[int | None, float]:
        """By seed, the logarithm of the seconds per sample, so that gaps are ratios."""
        return {s.seed: log_time(s) for s in self.samples if s.step_seconds}

    def band(self, name: str) -> Band | None:
        """A curve over the steps that every seed recorded."""
        curves = [sample.curves.get(name) for sample in self.samples]
        found = [curve for curve in curves if curve is not None]
        if not found or len(found) < len(curves):
            return None
        steps = found[0].steps
        if all(np.array_equal(curve.steps, steps) for curve in found):
            values = np.array([curve.values for curve in found])
        else:
            steps = reduce(np.intersect1d, (curve.steps for curve in found))
            values = np.array([c.values[np.searchsorted(c.steps, steps)] for c in found])
        return Band(steps, values.sum(axis=0) / len(found), values.min(axis=0), values.max(axis=0))


def log_time(sample: Sample) -> float:
    assert sample.step_seconds
    return math.log(sample.step_seconds / (sample.samples_per_step or 1))


def _merged(notes: Iterable[str]) -> Iterator[str]:
    """Deduplicate notes. Those that differ in one number are merged into one, with "1 or 2"."""
    alike = defaultdict(list)
    for note in dict.fromkeys(notes):
        parts = _NUMBER.split(note)
        alike[tuple(parts[::2])].append(parts)
    for versions in alike.values():
        places = [list(dict.fromkeys(place)) for place in zip(*versions, strict=True)]
        if sum(len(place) > 1 for place in places) == 1:
            yield "".join(" or ".join(sorted(p, key=lambda n: (len(n), n))) for p in places)
        else:
            yield from map("".join, versions)
