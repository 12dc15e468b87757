"""Steps, samples and time to a target loss."""

import math
from collections.abc import Iterable

from optlab.analysis.entry import Entry, Row
from optlab.analysis.rows import TARGET_KEYS


def default_target(entries: Iterable[Entry], min_effect: float) -> float | None:
    """The best final loss, plus the smallest gap that matters."""
    losses = [entry.row["val_loss"] for entry in entries if entry.row["val_loss"] is not None]
    return min(losses) + min_effect if losses else None


def compile_seconds(entry: Entry) -> float:
    """The cold time; or the warm one, which is all that a cell with `cold: false` has."""
    return entry.row.get("compile_cold_seconds") or entry.row.get("compile_warm_seconds") or 0.0


def reach(entry: Entry, target: float | None) -> Row:
    """The row keys for the first evaluation at which the mean over seeds meets the target."""
    keys: Row = dict.fromkeys(TARGET_KEYS) | {"target_loss": target}
    band = entry.band("val_loss") if entry.ok else None
    if band is None or target is None:
        return keys
    steps = band.curve.first_at_or_below(_inclusive(target))
    if steps is None:
        return keys
    per_step, seconds = entry.samples[0].samples_per_step, entry.row["step_seconds"]
    return keys | {
        "steps_to_target": steps,
        "samples_to_target": steps * per_step if per_step else None,
        "seconds_to_target": compile_seconds(entry) + steps * seconds if seconds else None,
    }


def log_seconds_by_seed(entry: Entry, target: float) -> dict[int | None, float]:
    """Each seed's own time to the target. One that misses it counts its whole run."""
    times = {}
    for sample in entry.samples:
        curve = sample.curves.get("val_loss")
        if curve is not None and len(curve.steps) and sample.step_seconds:
            steps = curve.first_at_or_below(_inclusive(target))
            steps = int(curve.steps[-1]) if steps is None else max(steps, 1)
            times[sample.seed] = math.log(compile_seconds(entry) + steps * sample.step_seconds)
    return times


def _inclusive(target: float) -> float:
    """A mean taken in another order may differ in its last digit, and must still meet itself."""
    return target + 1e-12 * abs(target)
