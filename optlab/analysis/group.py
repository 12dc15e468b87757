"""Cells that do the same work, compared with their baseline and their siblings."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from optlab import catalog
from optlab.analysis.entry import Entry
from optlab.analysis.intervals import paired_gap, pooled_variance
from optlab.analysis.noise import Noise, measure_noise
from optlab.analysis.rows import cell_row
from optlab.analysis.target import compile_seconds, default_target, reach
from optlab.schema.settings import MinEffect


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
    target_loss: float | None = None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.ok]

    @property
    def speed_floor(self) -> float:
        """The smallest gap in log time that is more than a tie."""
        return _speed_floor(self.min_effect, self.noise)

    def why_untimed(self, entry: Entry) -> str | None:
        """Why an ok cell's speed has no place in a ranking."""
        if entry.row["step_seconds"] is None:
            return "its speed was not measured"
        if entry.emulated:
            return "this hardware emulates its precision, so its speed is not ranked"
        if entry.hardware != self.hardware:
            return f"it ran on {entry.hardware}, so its speed is not ranked"
        return None


def build_group(title: str, asked: list[Entry], target_loss: float | None) -> Group:
    """Fill in the rows of the cells that were asked for, of which at least one has a result."""
    entries = [entry for entry in asked if entry.samples]
    by_hardware: dict[str | None, list[Entry]] = defaultdict(list)
    for entry in entries:
        entry.row = cell_row(entry)
        if entry.ok:
            by_hardware[entry.hardware].append(entry)
    hardware = max(by_hardware, key=lambda kind: len(by_hardware[kind]), default=None)
    baselines = {entry.hardware: entry for entry in asked if entry.id == asked[0].id}
    group = Group(
        title=title,
        entries=entries,
        baseline=baselines.get(hardware, asked[0]),
        hardware=hardware,
        min_effect=asked[0].min_effect,
        noise=measure_noise(by_hardware.get(hardware, ())),
    )
    _compare_losses(group, baselines)
    for kind, cells in by_hardware.items():
        _compare_speeds(cells, baselines.get(kind), group.min_effect)
        _compare_siblings(cells, group.min_effect)
    if target_loss is None:
        timed = [entry for entry in group.ok if not group.why_untimed(entry)]
        target_loss = default_target(timed or group.ok, group.min_effect.loss)
    if any(entry.losses for entry in group.ok):
        group.target_loss = target_loss
    for entry in entries:
        entry.row |= reach(entry, group.target_loss)
    return group


def _speed_floor(min_effect: MinEffect, noise: Noise) -> float:
    return max(math.log1p(min_effect.speed), noise.level)


def _compare_losses(group: Group, baselines: dict[str | None, Entry]) -> None:
    others = [entry for entry in group.ok if entry.id != group.baseline.id]
    for baseline in baselines.values():
        if baseline.ok:
            baseline.row["loss_vs_baseline"] = "baseline"
    for entry in others:
        baseline = baselines.get(entry.hardware, group.baseline)
        gap = paired_gap(entry.losses, baseline.losses, len(others)) if baseline.ok else None
        if gap:
            low, high = gap.bounds or (None, None)
            entry.row["loss_vs_baseline"] = gap.call(group.min_effect.loss)
            entry.row |= {"loss_gap": gap.mean, "loss_gap_low": low, "loss_gap_high": high}


def _compare_speeds(cells: list[Entry], baseline: Entry | None, min_effect: MinEffect) -> None:
    if baseline is None or not baseline.ok or not baseline.log_times:
        return
    baseline.row |= {"speed_vs_baseline": "baseline", "speedup": 1.0}
    floor = _speed_floor(min_effect, measure_noise(cells))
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
            entry.row |= {"speed_vs_baseline": gap.call(floor)}
            entry.row |= {"speedup_low": low, "speedup_high": high}


def _compare_siblings(cells: list[Entry], min_effect: MinEffect) -> None:
    floor = _speed_floor(min_effect, measure_noise(cells))
    pooled = pooled_variance([entry.log_times for entry in cells if not entry.emulated])
    for entry, plain in _siblings(cells, "compile"):
        before, after = plain.row["step_seconds"], entry.row["step_seconds"]
        cost = compile_seconds(entry) - compile_seconds(plain)
        gap = paired_gap(entry.log_times, plain.log_times, 1, pooled)
        tie = gap is not None and gap.call(floor) == "tie"
        if cost > 0 and math.log(before / after) > floor and not tie:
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
        return tuple(c.label for name, c in entry.cell.choices.items() if name != axis)

    timed = [entry for entry in cells if entry.cell and entry.row["step_seconds"]]
    plain = {rest(entry): entry for entry in reversed(timed) if entry.names[axis] == default}
    changed = (entry for entry in timed if entry.names[axis] != default)
    return [(entry, plain[rest(entry)]) for entry in changed if rest(entry) in plain]
