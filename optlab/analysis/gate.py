"""The regression gate. A change fails it only beyond both its threshold and the noise."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from statistics import fmean

from optlab.analysis.changes import changes
from optlab.analysis.comparison import Comparison
from optlab.analysis.entry import Entry, log_time
from optlab.analysis.intervals import Variance, critical_t, paired_gap, variance_of
from optlab.analysis.noise import measure_noise, rerun_deviation
from optlab.analysis.units import as_bytes, as_gap, as_loss, listing
from optlab.schema.settings import Effect, MinEffect, effect_size

PROCESS_NOISE = 0.02
"""The deviation assumed between two processes' step times, where nothing was repeated."""
_EVERY_SEED = "the old run alone, as every seed is clearly worse"
_NO_SEED_BETTER = "the old run's seeds, as no seed is better"

Pair = tuple[Entry, Entry]


@dataclass(frozen=True)
class Limits:
    slowdown: float = 0.05
    memory_growth: float = 0.02
    loss_increase: Effect = MinEffect().loss
    """A difference, or a share of the old loss such as "0.5%"."""


@dataclass(frozen=True)
class GateCheck:
    """A change for the worse is positive: a share for time and memory, a difference for loss."""

    old: float
    new: float
    change: float
    limit: float
    noise: float
    noise_from: str

    @property
    def over_limit(self) -> bool:
        return self.change > self.limit and not math.isclose(self.change, self.limit)

    @property
    def failed(self) -> bool:
        return self.over_limit and self.change > self.noise


@dataclass
class Match:
    label: str
    old: Entry
    new: Entry
    checks: dict[str, GateCheck] = field(default_factory=dict)
    regressions: list[str] = field(default_factory=list)


@dataclass
class Gate:
    matches: list[Match]
    added: list[str]
    removed: list[str]
    changes: list[dict[str, str | None]]
    notes: list[str]

    @property
    def passed(self) -> bool:
        return not any(match.regressions for match in self.matches)


def compare(old: Comparison, new: Comparison, limits: Limits) -> Gate:
    pairs, removed, added = _match(old.entries, [*new.entries, *new.not_run])
    several = len({entry.names["workload"] for entry in (*old.entries, *new.entries)}) > 1

    def name(entry: Entry) -> str:
        return f"{entry.names['workload']}: {entry.label}" if several else entry.label

    matches = [Match(name(after), before, after) for before, after in pairs]
    both_ok = [match for match in matches if match.old.ok and match.new.ok]
    timed = [match for match in both_ok if match.old.log_times and match.new.log_times]
    same_hardware = [match for match in timed if match.old.hardware == match.new.hardware]
    _check_speed(same_hardware, limits.slowdown)
    _check_loss([m for m in both_ok if m.old.losses and m.new.losses], limits.loss_increase)
    for match in both_ok:
        _check_memory(match, limits.memory_growth)
    for match in matches:
        match.regressions = _regressions(match)
    notes = _notes(matches, [match for match in timed if "step_seconds" not in match.checks])
    return Gate(matches, [*map(name, added)], [*map(name, removed)], changes(pairs), notes)


def _match(old: list[Entry], new: list[Entry]) -> tuple[list[Pair], list[Entry], list[Entry]]:
    """Pair cells by label, then the rest by content, and return those left on each side."""
    keys: tuple[Callable[[Entry], Hashable], ...] = (
        lambda entry: (entry.slot, entry.hardware),
        lambda entry: entry.slot,
        lambda entry: entry.slot[:2] + entry.slot[3:],  # On another type of device.
        _labels_and_settings,
        lambda entry: (entry.id, entry.hardware),
        lambda entry: entry.id,
        # An axis value's label grows when a sibling with the same name joins the suite.
        lambda entry: (
            (entry.group, *(c.id for c in entry.cell.choices.values())) if entry.cell else id(entry)
        ),
    )
    partner: dict[Entry, Entry] = {}
    for key in keys:
        taken = set(partner.values())
        free = defaultdict(list)
        for entry in new:
            if entry not in taken:
                free[key(entry)].append(entry)
        for entry in old:
            if entry not in partner and free[key(entry)]:
                partner[entry] = free[key(entry)].pop(0)
    taken = set(partner.values())
    return (
        [(entry, partner[entry]) for entry in old if entry in partner],
        [entry for entry in old if entry not in partner],
        [entry for entry in new if entry not in taken],
    )


def _labels_and_settings(entry: Entry) -> Hashable:
    """The same whether a suite gives a setting in `train` or as an axis."""
    if (cell := entry.cell) is None:
        return id(entry)
    settings = cell.train.axis_values() | ({} if cell.train.budget == "steps" else {"steps": None})
    return (cell.replace(varied={}).slot, *settings.values())


def _repeats(entry: Entry) -> list[float]:
    """The log time of every process that ran this cell."""
    ran = (*entry.samples, *entry.controls)
    return [log_time(sample) for sample in ran if sample.status == "ok" and sample.step_seconds]


def _check_speed(matches: list[Match], limit: float) -> None:
    # The two runs happened at different times, so timings cannot be paired by seed.
    sides = [(_repeats(match.old), _repeats(match.new)) for match in matches]
    pooled = variance_of([side for pair in sides for side in pair])
    drift = max(
        measure_noise(match.old for match in matches).control or 0.0,
        measure_noise(match.new for match in matches).control or 0.0,
    )
    for match, (before, after) in zip(matches, sides, strict=True):
        estimate = variance_of([before, after]).pooled_with(pooled)
        if estimate.degrees >= 2:
            source = "the spread between repeated trials"
            variance = estimate.variance * (1 / len(before) + 1 / len(after))
        else:
            source = (
                "the scatter of step times inside each trial, "
                f"plus an assumed {PROCESS_NOISE:.0%} between processes"
            )
            estimate = _single_trial_variance(match)
            variance = estimate.variance
        margin = critical_t(estimate.degrees, len(matches), sides=1) * math.sqrt(variance)
        clear = _clear_gap(before, math.log1p(limit))
        if len(after) > 1 and clear < min(min(after) - max(before), margin):
            margin, source = clear, _EVERY_SEED
        if drift > margin:
            margin, source = drift, "the baseline's drift against its control trials"
        old, new = match.old.row, match.new.row
        key = "samples_per_second"
        per_sample = old[key] and new[key]  # So that a changed batch size is no slowdown.
        ratio = old[key] / new[key] if per_sample else new["step_seconds"] / old["step_seconds"]
        noise = math.expm1(min(margin, 700))
        match.checks["step_seconds"] = GateCheck(
            old["step_seconds"], new["step_seconds"], ratio - 1, limit, noise, source
        )


def _single_trial_variance(match: Match) -> Variance:
    """The variance of the gap between two single trials (Welch-Satterthwaite)."""
    scatters = [entry.samples[0].scatter for entry in (match.old, match.new)]
    parts = [Variance(s.error**2, s.blocks - 1) for s in scatters if s]
    variance = 2 * PROCESS_NOISE**2 + sum(part.variance for part in parts)
    denominator = sum(part.variance**2 / part.degrees for part in parts)
    return Variance(variance, int(min(1000, variance**2 / denominator)) if denominator else 1000)


def _clear_gap(old: list[float], limit: float) -> float:
    """How far every seed must be worse for a change to fail, however wide its interval is.

    Uneven damage widens the interval, so this looks only at how the old run varied.
    """
    return max(limit, min(2 * math.sqrt(variance_of([old]).variance), 3 * limit))


def _check_loss(matches: list[Match], max_increase: Effect) -> None:
    for match in matches:
        before, after = match.old.losses, match.new.losses
        old, new = match.old.row["val_loss"], match.new.row["val_loss"]
        gap = paired_gap(after, before, len(matches), sides=1)
        estimate = variance_of([list(before.values()), list(after.values())])
        noise, source = 0.0, "nothing: one seed gives no estimate, so the threshold alone decides"
        if shared := [seed for seed in before if seed in after]:
            old, new = (fmean(side[seed] for seed in shared) for side in (before, after))
        limit = effect_size(max_increase, old)
        least = gap.smallest if gap else min(after.values()) - max(before.values())
        if gap and gap.margin is not None:
            noise, source = gap.margin, "the spread of the seeds' paired differences"
            # If nothing changed, the new seeds vary as the old ones do. This second test gets
            # a fifth of the error rate.
            own = variance_of([list(before.values())])
            bound = critical_t(own.degrees, 5 * len(matches), sides=1)
            bound *= math.sqrt(2 * own.variance / gap.seeds)
            if least >= -limit and bound < gap.mean <= noise:
                noise, source = bound, _NO_SEED_BETTER
        elif gap is None and estimate.degrees:
            error = math.sqrt(estimate.variance * (1 / len(before) + 1 / len(after)))
            noise = critical_t(estimate.degrees, len(matches), sides=1) * error
            source = "the spread between seeds, which the two runs do not share"
        siblings = (other.old for other in matches if other.old.group == match.old.group)
        clear = max(_clear_gap(list(before.values()), limit), 2 * rerun_deviation(siblings))
        if least > clear and new - old <= noise:
            noise, source = clear, _EVERY_SEED
        match.checks["val_loss"] = GateCheck(old, new, new - old, limit, noise, source)


def _check_memory(match: Match, limit: float) -> None:
    # Each type of device has its own allocator, so only the state compares between them.
    same_device = match.old.names["device"] == match.new.names["device"]
    for key in ("peak_bytes", "state_bytes") if same_device else ("state_bytes",):
        old, new = match.old.row[key], match.new.row[key]
        if old is not None and new is not None:
            seeds = [[s.memory[key] or 0 for s in e.samples] for e in (match.old, match.new)]
            noise = max(max(sizes) - min(sizes) for sizes in seeds) / max(old, 1)
            change, source = (new - old) / max(old, 1), "the range between seeds"
            if change <= noise and _every_seed_grew(match, key, limit):
                noise, source = limit, _EVERY_SEED
            match.checks[key] = GateCheck(old, new, change, limit, noise, source)


def _every_seed_grew(match: Match, key: str, limit: float) -> bool:
    """Each new seed against the same old one, or else against the largest."""
    old = {sample.seed: sample.memory[key] or 0 for sample in match.old.samples}
    return all(
        (sample.memory[key] or 0) > (1 + limit) * old.get(sample.seed, max(old.values()))
        for sample in match.new.samples
    )


def _regressions(match: Match) -> list[str]:
    if match.old.ok and not match.new.ok:
        return [": ".join(filter(None, [f"was ok, and is {match.new.status}", match.new.reason]))]
    return [describe(key, check) for key, check in match.checks.items() if check.failed]


def describe(key: str, check: GateCheck) -> str:
    if key == "val_loss":
        return (
            f"the loss rose from {as_loss(check.old)} to {as_loss(check.new)} "
            f"({as_gap(check.change, check.old)}; limit {check.limit:.3g}, noise {check.noise:.2g})"
        )
    bounds = f"limit {check.limit * 100:g}%, noise {check.noise:.1%}"
    if key == "step_seconds":
        return f"{check.change:.1%} slower ({bounds})"
    what = "peak memory" if key == "peak_bytes" else "optimizer state"
    return f"{what} grew from {as_bytes(check.old)} to {as_bytes(check.new)} ({bounds})"


def _notes(matches: list[Match], across_hardware: list[Match]) -> list[str]:
    notes = [
        f"Speed is not compared across hardware: {old or 'unknown'} against {new or 'unknown'}."
        for old, new in dict.fromkeys((m.old.hardware, m.new.hardware) for m in across_hardware)
    ]
    for key, what in (("step_seconds", "speed"), ("val_loss", "loss")):
        sources = dict.fromkeys(m.checks[key].noise_from for m in matches if key in m.checks)
        notes += [f"Noise in {what} is taken from {source}." for source in sources]
    for match in matches:
        for key, check in match.checks.items():
            if check.over_limit and not check.failed:
                notes.append(f"{match.label}: {describe(key, check)}, which is within the noise.")
    if moved := [m.label for m in matches if "val_loss" in m.checks and _data_differs(m)]:
        notes.append(f"The data changed, which may account for a change in loss: {listing(moved)}.")
    if lacking := [m.label for m in matches if m.new.ok and m.old.losses and not m.new.losses]:
        notes.append(f"The new run has no validation loss to compare: {listing(lacking)}.")
    if partial := [m.label for m in matches if m.new.samples and m.new.missing_seeds]:
        notes.append(f"Some seeds of the new run have not run yet: {listing(partial)}.")
    return notes


def _data_differs(match: Match) -> bool:
    """Whether the data, the validation samples or a file other than code has changed."""
    if len({e.cell.train.eval_samples for e in (match.old, match.new) if e.cell}) > 1:
        return True
    old, new = (
        {name: digest for name, digest in e.samples[0].inputs.items() if not name.endswith(".py")}
        | {
            key: d
            for key, d in (e.cell.workload.digests if e.cell else {}).items()
            if key != "target"
        }
        for e in (match.old, match.new)
    )
    return any(new.get(name, digest) != digest for name, digest in old.items())
