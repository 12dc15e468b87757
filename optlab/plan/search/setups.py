"""Estimating and probing: for each arithmetic, the quickest set-up that fits."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from optlab.analysis.fitting import over_budget
from optlab.analysis.units import as_bytes
from optlab.catalog import AXES
from optlab.catalog.host import Host
from optlab.plan.budget import calibration_of
from optlab.plan.rules import judge
from optlab.plan.search.ledger import Ledger
from optlab.schema.result import Result, compile_seconds
from optlab.schema.trial import Cell, Trial

_PROBE_SECONDS = 0.25
_PROBE_STEPS = 16
_CLEAR_GAIN = 0.08
"""A probe is short, so a smaller gain may be noise."""
_COMPILE_SHARE = 0.15
"""Of the search's time: what one probe may take, and all the compiling of a finalist's trials."""
_FINAL_TRIALS = 4


@dataclass(frozen=True)
class Probe:
    """A few timed steps of a cell that fits."""

    cell: Cell
    result: Result
    step_seconds: float

    @property
    def overhead_seconds(self) -> float:
        """What a trial of it takes beside its steps and its evaluation."""
        steps = len(self.result.losses) * self.step_seconds
        return max(0.0, (self.result.wall_seconds or 0.0) - steps)

    @property
    def compile_seconds(self) -> float:
        """Zero unless the budget counts it."""
        return compile_seconds(self.result.figures) * self.cell.train.count_compile

    def steps_in(self, seconds: float) -> float:
        return (seconds - self.compile_seconds) / self.step_seconds


@dataclass
class Setup:
    """The set-up for one arithmetic."""

    probe: Probe
    """The quickest that has been probed."""
    cell: Cell
    """The same with what sped the baseline up. Only a finalist's is probed, as it may compile."""
    ratio: float = 1.0
    """The predicted step time of `cell` over that of the probe."""
    final_probe: Probe | None = None


class _Gain(NamedTuple):
    """The time that one value of an axis takes off the baseline's step."""

    seconds: float
    axis: str
    label: str


@dataclass
class Prober:
    ledger: Ledger
    host: Host
    memory_bytes: int | None
    dropped: dict[str, tuple[Cell, str]] = field(default_factory=dict)
    """By label."""
    too_large: set[str] = field(default_factory=set)

    def baseline(self, cells: list[Cell]) -> Probe | None:
        """The first cell as the suite has it; or if that does not fit, its quickest set-up."""
        [probe] = self.fit(cells[:1], grow=False)
        if self._is_tight(cells[0], probe):
            [probe] = self._quickest([cells], [probe])
        return probe

    def setups(self, alike: list[list[Cell]], baseline: Probe) -> list[Setup]:
        """Each list has the cells of one arithmetic, and the first is the baseline's."""
        probes = self.fit([cells[0] for cells in alike])
        tight = [i for i, cells in enumerate(alike) if self._is_tight(cells[0], probes[i])]
        eased = self._quickest([alike[i] for i in tight], [probes[i] for i in tight])
        best = dict(enumerate(probes)) | dict(zip(tight, eased, strict=True))
        reference = best[0] or baseline
        gains = self._speed_axes(alike[0], reference, only_compile=0 in tight)
        return [
            self._sped_up(cells, probe, gains, reference)
            for cells, probe in zip(alike, best.values(), strict=True)
            if probe
        ]

    def _sped_up(
        self, cells: list[Cell], probe: Probe, gains: list[_Gain], reference: Probe
    ) -> Setup:
        """With each of the baseline's gains that this arithmetic can have, the largest first."""
        cell, saved = probe.cell, 0.0
        for gain in sorted(gains, reverse=True):
            quicker = _with_labels(cells, cell, {gain.axis: gain.label})
            moved = gain.axis in _changes(cell, probe.cell)
            if quicker and not moved and not judge(quicker, self.host).reason:
                cell, saved = quicker, saved + gain.seconds
        saved = min(saved, 0.9 * reference.step_seconds)
        return Setup(probe, cell, 1 - saved / max(probe.step_seconds, reference.step_seconds))

    def settle(self, setups: list[Setup], seconds: float) -> None:
        """Probe the predicted combinations, and keep those that take more steps in that time."""
        unprobed = [setup for setup in setups if setup.cell is not setup.probe.cell]
        probes = self.fit([setup.cell for setup in unprobed], grow=False)
        for setup, probe in zip(unprobed, probes, strict=True):
            if probe and probe.steps_in(seconds) > setup.probe.steps_in(seconds):
                setup.cell, setup.ratio = probe.cell, probe.step_seconds / setup.probe.step_seconds
                setup.final_probe = probe
                continue
            if probe and probe.step_seconds < setup.probe.step_seconds:
                self._drop(probe.cell, "its steps are quicker, but compiling costs it more")
            elif probe:
                self._drop(probe.cell, _slower(probe, setup.probe))
            setup.cell, setup.ratio = setup.probe.cell, 1.0

    def fit(self, cells: list[Cell], grow: bool = True) -> list[Probe | None]:
        """Each cell at the largest micro-batch that fits, with its global batch unchanged."""
        waiting = dict(enumerate(self._splits(cells, grow)))
        probes: dict[int, Probe] = {}
        while waiting := {index: splits for index, splits in waiting.items() if splits}:
            asked = {index: splits.pop(0) for index, splits in waiting.items()}
            results = self.ledger.run([self._probe_trial(cell) for cell in asked.values()])
            for (index, cell), result in zip(asked.items(), results, strict=True):
                too_large = why_too_large(result, self.memory_bytes)
                if too_large or not (result.timing and result.timing.step_seconds):
                    self._drop(cells[index], too_large or _why_failed(result), bool(too_large))
                else:
                    probes[index] = Probe(cell, result, result.timing.step_seconds)
                    self.dropped.pop(cells[index].label, None)
                if not too_large:
                    del waiting[index]
        return [probes.get(index) for index in range(len(cells))]

    def _splits(self, cells: list[Cell], grow: bool) -> list[list[Cell]]:
        """For each cell, the splits of its batch that the estimate allows, the largest first."""
        if self.memory_bytes is None:
            return [[cell] for cell in cells]
        splits = [
            [s for s in _splits_of(cell, grow) if not judge(s, self.host).reason] for cell in cells
        ]
        whole = self._estimates([each[0] for each in splits])
        over = [i for i, found in enumerate(whole) if self._over(found)]
        # Gradients that wait for the next micro-batch raise the peak, so a split is traced anew.
        parts = self._estimates([splits[i][min(1, len(splits[i]) - 1)] for i in over])
        for index, found in zip(over, parts, strict=True):
            largest = found.get("max_batch_size")
            splits[index] = [
                s for s in splits[index][1:] if largest is None or s.train.batch_size <= largest
            ]
            if not splits[index]:
                needs = as_bytes(whole[index]["needed_bytes"] or 0)
                why = f"it is estimated to need {needs}, and no split of its batch fits"
                self._drop(cells[index], why, too_large=True)
        return splits

    def _estimates(self, cells: list[Cell]) -> list[dict[str, float | None]]:
        """A compiled cell has none, as a trace gives only an upper bound. Its probe decides."""
        traced = [cell for cell in cells if not cell.compiles]
        limit = self.memory_bytes
        trials = [Trial(cell=c, seed=0, purpose="estimate", memory_bytes=limit) for c in traced]
        results = iter(self.ledger.run(trials))
        return [{} if cell.compiles else next(results).figures for cell in cells]

    def _over(self, figures: dict[str, float | None]) -> bool:
        return (figures.get("needed_bytes") or 0) > (self.memory_bytes or math.inf)

    def fits_by_estimate(self, cell: Cell) -> bool:
        [figures] = self._estimates([cell])
        return bool(figures.get("max_batch_size"))

    def _probe_trial(self, cell: Cell) -> Trial:
        limit = min(cell.train.timeout or math.inf, self.ledger.seconds * _COMPILE_SHARE)
        trial = calibration_of(cell, _PROBE_SECONDS, cell.train.untimed_steps + _PROBE_STEPS)
        return (
            trial.model_copy(update={"cell": trial.cell.with_train(timeout=limit)})
            if cell.compiles
            else trial
        )

    def _is_tight(self, cell: Cell, probe: Probe | None) -> bool:
        """Whether memory limits it, so that saving some may make it fit or make it quicker."""
        if probe is None:
            return cell.label in self.too_large
        return probe.cell.train.batch_size < cell.train.batch_size

    def _quickest(self, alike: list[list[Cell]], plain: list[Probe | None]) -> list[Probe | None]:
        """For arithmetics that are short of memory: each way to save some, and then all at once."""
        singles = [
            [c for c in cells if len(_changes(c, cells[0])) == 1 and not c.compiles]
            for cells in alike
        ]
        probes = self._fit_each(singles)
        together = []
        for cells, tried, fits in zip(alike, singles, probes, strict=True):
            # Without the ways that this model refuses. One that saved too little may yet help.
            usable = [c for c, p in zip(tried, fits, strict=True) if p or c.label in self.too_large]
            changes = dict(change for c in usable for change in _changes(c, cells[0]).items())
            cell = _with_labels(cells, cells[0], changes) if len(changes) > 1 else None
            together.append([cell] if cell else [])
        best = []
        for first, alone, joint in zip(plain, probes, self._fit_each(together), strict=True):
            found = list(filter(None, [first, *alone, *joint]))
            best.append(min(found, key=lambda probe: probe.step_seconds, default=None))
            for probe in found:
                if best[-1] and probe is not best[-1]:
                    self._drop(probe.cell, _slower(probe, best[-1]))
        return best

    def _fit_each(self, lists: list[list[Cell]]) -> list[list[Probe | None]]:
        """Several lists in one round."""
        probes = iter(self.fit([cell for cells in lists for cell in cells]))
        return [[next(probes) for _ in cells] for cells in lists]

    def _speed_axes(self, cells: list[Cell], reference: Probe, only_compile: bool) -> list[_Gain]:
        """Move one axis at a time, and return the values that help."""
        moves = [
            (cell, changes)
            for each in cells
            if len(changes := _changes(each, reference.cell)) == 1
            and (each.compiles or not only_compile)
            and (cell := _with_labels(cells, reference.cell, changes))
        ]
        gains = []
        for (_, changes), probe in zip(
            moves, self.fit([c for c, _ in moves], grow=False), strict=True
        ):
            [(axis, label)] = changes.items()
            if probe is None:
                continue
            saved = reference.step_seconds - probe.step_seconds
            again = probe.overhead_seconds - reference.overhead_seconds
            if saved < _CLEAR_GAIN * reference.step_seconds:
                self._drop(probe.cell, _slower(probe, reference))
            elif again * _FINAL_TRIALS > 2 * _COMPILE_SHARE * self.ledger.seconds:
                self._drop(probe.cell, "it is quicker, but starts too slowly for the time given")
            else:
                gains.append(_Gain(saved, axis, label))
        return gains

    def _drop(self, cell: Cell, why: str, too_large: bool = False) -> None:
        self.dropped[cell.label] = cell, why
        self.too_large |= {cell.label} if too_large else set()


def why_too_large(result: Result, memory_bytes: int | None) -> str | None:
    if result.status == "oom":
        return "it ran out of memory"
    figures = result.memory.model_dump() if result.memory else {}
    over = figures.get("peak_bytes") is not None and over_budget(figures, memory_bytes)
    return f"it {over}" if over else None


def _why_failed(result: Result) -> str:
    if result.status == "timeout":
        return "it did not start within its share of the time"
    return ": ".join(filter(None, [result.status, result.reason]))


def _slower(probe: Probe, other: Probe) -> str:
    ratio = probe.step_seconds / other.step_seconds
    return f"it computes what {other.cell.label} does, in {ratio:.2f} times the time"


def _changes(cell: Cell, other: Cell) -> dict[str, str]:
    return {a: cell.labels[a] for a in AXES if cell.labels[a] != other.labels[a]}


def _with_labels(cells: Iterable[Cell], start: Cell, changes: dict[str, str]) -> Cell | None:
    """The one of these cells that is `start` with other values, and with its split of the batch."""
    for cell in cells:
        if changes and _changes(cell, start) == changes:
            return split(cell, start.train.batch_size)
    return None


def _splits_of(cell: Cell, grow: bool) -> list[Cell]:
    total = cell.train.batch_size * cell.train.accumulation
    small = [size for size in range(1, math.isqrt(total) + 1) if total % size == 0]
    sizes = sorted({*small, *(total // size for size in small)}, reverse=True)
    return [split(cell, size) for size in sizes if grow or size <= cell.train.batch_size]


def split(cell: Cell, batch_size: int) -> Cell:
    """The cell with the same global batch, in micro-batches of that size."""
    if batch_size == cell.train.batch_size:
        return cell
    count = cell.train.batch_size * cell.train.accumulation // batch_size
    parts = [
        x for x in cell.label.split(" / ") if not x.startswith(("batch_size=", "accumulation="))
    ]
    label = " / ".join([*parts, f"batch_size={batch_size}", f"accumulation={count}"])
    return cell.with_train(batch_size=batch_size, accumulation=count).replace(label=label)
