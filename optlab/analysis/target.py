"""The target loss, and the steps, samples and time that a cell takes to reach it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from optlab.analysis.entry import Entry, Row
from optlab.analysis.intervals import BySeed, paired_gap
from optlab.analysis.rows import TARGET_KEYS, on_seeds, shared_seeds
from optlab.schema import result


@dataclass(frozen=True)
class Target:
    loss: float
    by_seed: BySeed = field(default_factory=dict)
    """Where the target is a cell's final loss, that of each of its seeds."""
    source: str | None = None
    """That cell, in words."""

    @classmethod
    def final_loss_of(cls, entry: Entry, source: str) -> "Target":
        return cls(entry.row["val_loss"], entry.losses, source)


def default_target(baseline: Entry, cells: Sequence[Entry]) -> Target | None:
    """The baseline's final loss; or the best of `cells`, if none of them trains down to it."""
    trained = [entry for entry in cells if entry.losses]
    if baseline.comparable and baseline.losses:
        target = Target.final_loss_of(baseline, "the baseline")
        # A baseline that ends above its untrained loss sets a target that is met at step 0.
        if any(reach(entry, target)["steps_to_target"] for entry in trained):
            return target
    if not trained:
        return None
    seeds = shared_seeds(trained)
    ranked = [entry for entry in trained if seeds <= entry.losses.keys()] or trained
    best = min(ranked, key=lambda entry: on_seeds(entry, seeds).row["val_loss"] or 0.0)
    return Target.final_loss_of(best, best.label)


def compile_seconds(entry: Entry) -> float:
    return result.compile_seconds(entry.row)


def seconds_at(entry: Entry, steps: float, step_seconds: float | None = None) -> float:
    """The time to a step. Compiling counts, unless an equal-time budget leaves it out."""
    train = entry.cell.train if entry.cell else None
    left_out = train and train.seconds and not train.count_compile
    start = 0.0 if left_out else compile_seconds(entry)
    return start + steps * float(step_seconds or entry.row["step_seconds"])


def owed_to_time(ahead: Entry, behind: Entry, noise: float) -> float:
    """Under equal time, how much of a lead in loss may come from having trained for longer.

    The ratio of their times is raised by its margin, or by the machine's `noise` if that is more,
    since a cell that was timed as faster by chance got more steps. `behind` is assumed to go on as
    over the second half of its run, which errs on the high side, as its lr decayed there too.
    """
    band = behind.band("val_loss")
    timed = all(e.cell and e.cell.train.seconds and e.row["step_seconds"] for e in (ahead, behind))
    if not timed or band is None or not band.steps[-1]:
        return 0.0
    halfway = float(np.interp(band.steps[-1] / 2, band.steps, band.mean))
    longer, shorter = (seconds_at(each, each.row["steps"]) for each in (ahead, behind))
    speed = paired_gap(ahead.log_times, behind.log_times, 1)
    margin = max(noise, speed.margin or 0.0) if speed else noise
    doublings = (math.log(longer / shorter) + margin) / math.log(2)
    return max(0.0, halfway - float(band.mean[-1])) * max(0.0, doublings)


def reach(entry: Entry, target: Target | None, baseline: Entry | None = None) -> Row:
    """The row keys for the first evaluation at which the mean over seeds meets the target.

    A target that is another cell's loss applies on the seeds that both cells have. `baseline`
    is given where the two times may be compared.
    """
    keys: Row = dict.fromkeys(TARGET_KEYS)
    if target is None:
        return keys
    loss = target.loss
    if entry.ok and target.by_seed:
        entry = on_seeds(entry, target.by_seed.keys())
        if not entry.samples or not entry.comparable:
            return keys
        if len(entry.samples) < len(target.by_seed):
            loss = fmean(target.by_seed[seed] for seed in entry.seeds)
    keys["target_loss"] = loss
    band = entry.band("val_loss") if entry.ok else None
    steps = band.curve.first_at_or_below(_inclusive(loss)) if band else None
    if steps is None:
        return keys
    per_step = entry.samples[0].samples_per_step
    seconds = seconds_at(entry, steps) if entry.row["step_seconds"] else None
    keys |= {"steps_to_target": steps, "seconds_to_target": seconds}
    keys["samples_to_target"] = steps * per_step if per_step else None
    if seconds and baseline:
        if not entry.seeds <= baseline.seeds:
            seconds = reach(on_seeds(entry, baseline.seeds), target)["seconds_to_target"]
        reference = reach(on_seeds(baseline, entry.seeds), target)["seconds_to_target"]
        keys["time_to_target_ratio"] = seconds / reference if seconds and reference else None
    return keys


def interpolated_seconds(entry: Entry) -> float:
    """The time to its row's target, on a straight line between the evaluations around it."""
    band, steps = entry.band("val_loss"), entry.row["steps_to_target"]
    assert band
    index = int(band.steps.searchsorted(steps))
    if index and math.isfinite(before := band.mean[index - 1]):
        overshoot = (entry.row["target_loss"] - band.mean[index]) / (before - band.mean[index])
        steps -= overshoot * (steps - band.steps[index - 1])
    return seconds_at(entry, steps)


def log_seconds_by_seed(entry: Entry, target: Target) -> dict[int | None, float]:
    """Each seed's own time to the target. One that misses it counts its whole run."""
    times = {}
    for sample in entry.samples:
        curve = sample.curves.get("val_loss")
        if curve is not None and len(curve.steps) and sample.step_seconds:
            loss = target.by_seed.get(sample.seed, target.loss)
            steps = curve.first_at_or_below(_inclusive(loss))
            steps = int(curve.steps[-1]) if steps is None else max(steps, 1)
            times[sample.seed] = math.log(seconds_at(entry, steps, sample.step_seconds))
    return times


def _inclusive(target: float) -> float:
    """A mean taken in another order may differ in its last digit, and must still meet itself."""
    return target + 1e-12 * abs(target)
