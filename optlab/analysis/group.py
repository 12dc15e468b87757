"""Cells that do the same work, compared with their baseline and their siblings."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

from optlab import catalog
from optlab.analysis.entry import Entry, Row
from optlab.analysis.intervals import Gap, paired_gap, pooled_variance
from optlab.analysis.noise import Noise, measure_noise
from optlab.analysis.rows import cell_row
from optlab.analysis.sample import Sample
from optlab.analysis.target import Target, compile_seconds, default_target, owed_to_time, reach
from optlab.data.inputs import ignored_names
from optlab.schema.settings import MinEffect

BUDGET_TOLERANCE = 0.15
"""The share by which a cell may miss a budget of seconds without a warning."""


@dataclass(kw_only=True, eq=False)
class Group:
    title: str
    entries: list[Entry]
    """The cells that have results, in the suite's order."""
    baseline: Entry
    """The suite's first cell, which may have failed or not run."""
    hardware: str | None
    """Where most cells ran. Speeds from other hardware are left out of rankings."""
    min_effect: MinEffect
    noise: Noise
    not_run: list[Entry] = field(default_factory=list)
    target: Target | None = None
    changed_inputs: list[str] = field(default_factory=list)
    """Files that changed between its trials. Only trials that read the latest are compared."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.ok]

    @property
    def equal_seconds(self) -> float | None:
        """The budget of every cell, if it is one of time."""
        return self.baseline.cell.train.seconds if self.baseline.cell else None

    @property
    def searched(self) -> bool:
        """Whether it is a search's final comparison, whose seeds and tuning the search chose."""
        return bool(self.baseline.run and self.baseline.run.search)

    @property
    def given_target_loss(self) -> float | None:
        """The target, if the user set it."""
        return self.target.loss if self.target and not self.target.source else None

    def why_untimed(self, entry: Entry) -> str | None:
        """Why an ok cell is left out of speed rankings, or None."""
        if entry.row["step_seconds"] is None:
            return "its speed was not measured"
        if entry.emulated:
            return "this hardware emulates its precision, so its speed is not ranked"
        if entry.hardware != self.hardware:
            return f"it ran on {entry.hardware}, so its speed is not ranked"
        return None

    def reach(self, entry: Entry, target: Target | None) -> Row:
        """A cell's row keys for a target, with its time as a ratio to the baseline's."""
        timed = all(e.comparable and not self.why_untimed(e) for e in (entry, self.baseline))
        return reach(entry, target, self.baseline if timed else None)


def build_group(title: str, asked: list[Entry], target_loss: float | None) -> Group:
    """Fill in the rows of the cells that were asked for, of which at least one has a result."""
    changed = _exclude_stale_trials(asked)
    by_hardware: dict[str | None, list[Entry]] = defaultdict(list)
    for entry in asked:
        entry.row = cell_row(entry)
        if entry.comparable:
            by_hardware[entry.hardware].append(entry)
    hardware = max(by_hardware, key=lambda kind: len(by_hardware[kind]), default=None)
    baselines = {entry.hardware: entry for entry in asked if entry.id == asked[0].id}
    group = Group(
        title=title,
        entries=[entry for entry in asked if entry.samples],
        not_run=[entry for entry in asked if not entry.samples],
        baseline=baselines.get(hardware, asked[0]),
        hardware=hardware,
        min_effect=asked[0].min_effect,
        noise=measure_noise(by_hardware.get(hardware, ())),
        changed_inputs=changed,
    )
    _compare_losses(group, baselines)
    for kind, cells in by_hardware.items():
        _compare_speeds(cells, baselines.get(kind), group.min_effect)
        _compare_siblings(cells, group.min_effect)
    if any(entry.losses for entry in group.ok):
        cells = [entry for entry in group.ok if entry.comparable]
        timed = [entry for entry in cells if not group.why_untimed(entry)]
        given = None if target_loss is None else Target(target_loss)
        group.target = given or default_target(group.baseline, timed or cells)
    for entry in group.entries:
        entry.row |= group.reach(entry, group.target)
    return group


def _exclude_stale_trials(cells: list[Entry]) -> list[str]:
    """Keep trials that read an older version of a file out of comparisons. Returns those files.

    A cell with some current trials keeps only those. One with none keeps its figures, unranked.
    """

    def inputs(entry: Entry, sample: Sample) -> dict[tuple[str | None, str, str], str]:
        # Two optimizers in different folders may each have a file of the same name.
        own = entry.cell.own_code if entry.cell else None
        code = own.digests.get("target") if own else None
        return {(code, name, ignored_names(x)): x for name, x in sample.inputs.items()}

    trials = [(e, s) for e in cells for s in e.samples if s.inputs and s.finished_at]
    latest: dict[tuple[str | None, str, str], str] = {}
    for entry, sample in sorted(trials, key=lambda trial: trial[1].finished_at or 0):
        latest |= inputs(entry, sample)
    changed: dict[str, None] = {}
    for entry in cells:
        older = [
            [key[1] for key, digest in inputs(entry, s).items() if latest.get(key) != digest]
            for s in entry.samples
        ]
        names = dict.fromkeys(name for names in older for name in names)
        changed |= names
        if current := [s for s, names in zip(entry.samples, older, strict=True) if not names]:
            entry.missing_seeds += len(entry.samples) - len(current)
            entry.samples = current
        else:
            entry.changed_inputs = list(names)
    return list(changed)


def _call(figure: str, gap: Gap, min_effect: float, noise: float = 0.0) -> Row:
    """`*_vs_baseline` is the older key, which has one value for both `same` and `unclear`."""
    call = gap.call(min_effect, noise)
    seeds = gap.seeds_to_call(min_effect, noise) if call == "unclear" else None
    return {
        f"{figure}_call": call,
        f"{figure}_vs_baseline": "tie" if call in ("same", "unclear") else call,
        f"{figure}_seeds_needed": seeds,
    }


def _compare_losses(group: Group, baselines: dict[str | None, Entry]) -> None:
    others = [entry for entry in group.ok if entry.id != group.baseline.id and entry.comparable]
    for baseline in baselines.values():
        if baseline.ok:
            baseline.row |= {"loss_vs_baseline": "baseline", "loss_call": "baseline"}
    for entry in others:
        baseline = baselines.get(entry.hardware, group.baseline)
        reference = baseline.losses if baseline.comparable else {}
        if gap := paired_gap(entry.losses, reference, len(others)):
            scale = fmean(reference[seed] for seed in entry.losses if seed in reference)
            low, high = gap.bounds or (None, None)
            ahead, behind = (entry, baseline) if gap.mean < 0 else (baseline, entry)
            bias = owed_to_time(ahead, behind, group.noise.level)
            entry.row |= _call("loss", gap, group.min_effect.for_loss(scale), bias)
            entry.row |= {"loss_gap": gap.mean, "loss_gap_low": low, "loss_gap_high": high}


def _compare_speeds(cells: list[Entry], baseline: Entry | None, min_effect: MinEffect) -> None:
    if baseline is None or not baseline.comparable or not baseline.log_times:
        return
    baseline.row |= {"speed_vs_baseline": "baseline", "speed_call": "baseline", "speedup": 1.0}
    noise = measure_noise(cells).level
    ranked = [entry for entry in cells if not entry.emulated and not baseline.emulated]
    pooled = pooled_variance([entry.log_times for entry in ranked])
    reference = baseline.log_times
    for entry in cells:
        gap = paired_gap(entry.log_times, reference, len(ranked) - 1, pooled)
        if entry is baseline or gap is None:
            continue
        entry.row["speedup"] = math.exp(-gap.mean)
        if gap.bounds and not entry.emulated and not baseline.emulated:
            # Two seeds can give an interval so wide that its end would overflow.
            high, low = (math.exp(min(-bound, 700)) for bound in gap.bounds)
            entry.row |= _call("speed", gap, min_effect.log_speed, noise)
            entry.row |= {"speedup_low": low, "speedup_high": high}


def _compare_siblings(cells: list[Entry], min_effect: MinEffect) -> None:
    floor = max(min_effect.log_speed, measure_noise(cells).level)
    pooled = pooled_variance([entry.log_times for entry in cells if not entry.emulated])
    for entry, plain in _siblings(cells, "compile"):
        before, after = plain.row["step_seconds"], entry.row["step_seconds"]
        cost = compile_seconds(entry) - compile_seconds(plain)
        gap = paired_gap(entry.log_times, plain.log_times, 1, pooled)
        unproven = gap is not None and gap.call(floor) in ("same", "unclear")
        if cost > 0 and math.log(before / after) > floor and not unproven:
            entry.row["compile_payoff_steps"] = math.ceil(cost / (before - after))
    for entry, single in _siblings(cells, "parallel"):
        ranks = entry.row.get("ranks") or 1
        alone, together = single.row["samples_per_second"], entry.row["samples_per_second"]
        if ranks > 1 and alone and together:
            entry.row["scaling_efficiency"] = together / (ranks * alone)


def _siblings(cells: list[Entry], axis: str) -> list[tuple[Entry, Entry]]:
    """Timed cells, each with the one that differs only in having the axis's default."""
    default = catalog.default(axis).name

    def rest(entry: Entry) -> tuple[str, ...]:
        assert entry.cell
        # By label, since tuning may have given the two different learning rates.
        return tuple(label for name, label in entry.cell.labels.items() if name != axis)

    timed = [entry for entry in cells if entry.cell and entry.row["step_seconds"]]
    plain = {rest(entry): entry for entry in reversed(timed) if entry.names[axis] == default}
    changed = (entry for entry in timed if entry.names[axis] != default)
    return [(entry, plain[rest(entry)]) for entry in changed if rest(entry) in plain]
