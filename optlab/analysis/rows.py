"""The row of a cell or a trial, before any comparison with others."""

import math
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace
from statistics import fmean, geometric_mean, mean
from typing import Any

import numpy as np

from optlab.analysis import bottlenecks
from optlab.analysis.entry import Entry, Row
from optlab.analysis.fitting import needed_bytes
from optlab.analysis.intervals import variance_of
from optlab.analysis.sample import MEMORY_KEYS, UTILIZATION_KEYS, Sample
from optlab.catalog import AXES, SETTING_AXES

PHASES = ("data", "forward", "backward", "optimizer")
TARGET_KEYS = (
    *("target_loss", "steps_to_target", "samples_to_target", "seconds_to_target"),
    "time_to_target_ratio",
)
KEYS = (
    *("label", "workload", *AXES, *SETTING_AXES, "status", "reason", "seeds", "lr", "tuned"),
    *("val_loss", "val_loss_std", "loss_vs_baseline", "loss_gap", "loss_gap_low", "loss_gap_high"),
    *("loss_call", "loss_seeds_needed", "best_val_loss", "best_step"),
    *("step_seconds", "train_seconds", "samples_per_second", "tokens_per_second", "emulated"),
    *("speed_vs_baseline", "speedup", "speedup_low", "speedup_high"),
    *("speed_call", "speed_seeds_needed"),
    *(f"{phase}_share" for phase in PHASES),
    *bottlenecks.KEYS,
    *TARGET_KEYS,
    *("compile_payoff_steps", "scaling_efficiency"),
    *(*MEMORY_KEYS, "needed_bytes"),
    *("measure", "device", "hardware", "group", "cell", "notes"),
)
TRIAL_KEYS = ("seed", "losses")
_TAKEN = frozenset((*KEYS, *TRIAL_KEYS))


def cell_row(entry: Entry) -> Row:
    """A cell's row. A failed cell gets no results, since its surviving seeds would be biased."""
    row = _naming(entry) | {"status": entry.status, "reason": entry.reason}
    row |= {"seeds": len(entry.samples), "emulated": entry.emulated}
    row |= {"lr": _mean(s.lr for s in entry.samples), "notes": " ".join(entry.notes) or None}
    if entry.status in ("ok", "diverged"):
        row |= _memory(entry.samples)
        row |= _figures([sample for sample in entry.samples if sample.status == entry.status])
    if entry.ok:
        row |= _outcome(entry, entry.samples)
        estimate = variance_of([list(entry.losses.values())])
        row["val_loss_std"] = math.sqrt(estimate.variance) if estimate.degrees else None
    return row


def trial_row(entry: Entry, sample: Sample) -> Row:
    """All that one trial measured, whatever its status."""
    row = _naming(entry) | {"status": sample.status, "reason": sample.reason, "seeds": 1}
    row |= {"lr": sample.lr, "emulated": sample.emulated, "notes": " ".join(sample.notes) or None}
    curve = sample.curves.get("train_loss")
    losses = [] if curve is None else curve.values.tolist()
    row |= {"seed": sample.seed, "losses": [None if math.isnan(x) else x for x in losses]}
    return row | _memory([sample]) | _figures([sample]) | _outcome(entry, [sample])


def on_seeds(entry: Entry, seeds: Set[int | None]) -> Entry:
    """The cell as it would be with only these of its seeds."""
    samples = [sample for sample in entry.samples if sample.seed in seeds]
    if len(samples) == len(entry.samples):
        return entry
    return replace(
        entry, samples=samples, row=entry.row | _outcome(entry, samples) | _figures(samples)
    )


def shared_seeds(cells: Sequence[Entry], within: Set[int | None] | None = None) -> set[int | None]:
    """The seeds that the cells have in common, passing over a cell that would leave none."""
    seeds = set(within or (cells[0].seeds if cells else ()))
    for entry in cells:
        seeds = seeds & entry.seeds or seeds
    return seeds


def figure_key(name: str) -> str:
    """The row key of a workload's metric or a technique's figure."""
    return f"metric_{name}" if name in _TAKEN else name


def _naming(entry: Entry) -> Row:
    return (
        dict.fromkeys(KEYS)
        | entry.names
        | (entry.cell.train.axis_values() if entry.cell else {})
        | {"label": entry.label, "hardware": entry.hardware, "group": entry.group}
        | {"cell": entry.id, "tuned": entry.tuning is not None}
    )


def _outcome(entry: Entry, samples: Sequence[Sample]) -> Row:
    # The intervals are of log times. Another mean could show a longer step as the faster one.
    seconds = _mean((s.step_seconds for s in samples), geometric_mean)
    stored = {key: _mean(s.utilization.get(key) for s in samples) for key in UTILIZATION_KEYS}

    def per_second(counts: Iterable[float | None]) -> float | None:
        count = _mean(counts)
        return count / seconds if count and seconds else None

    return {
        "val_loss": _mean(s.val_loss for s in samples),
        **_best(replace(entry, samples=list(samples))),
        "step_seconds": seconds,
        **bottlenecks.utilization(stored, seconds, _mean(s.shares.get("data") for s in samples)),
        "train_seconds": seconds * entry.cell.train.steps if seconds and entry.cell else None,
        "samples_per_second": per_second(s.samples_per_step for s in samples),
        "tokens_per_second": per_second(s.tokens_per_step for s in samples),
    } | {f"{phase}_share": _mean(s.shares.get(phase) for s in samples) for phase in PHASES}


def _best(entry: Entry) -> Row:
    """The evaluation at which the mean over seeds is lowest."""
    band = entry.band("val_loss")
    if band is None or np.isnan(band.mean).all():
        return {"best_val_loss": None, "best_step": None}
    index = int(np.nanargmin(band.mean))
    last = _mean(s.val_loss for s in entry.samples) if index == len(band.mean) - 1 else None
    # The final loss itself, since a mean taken in another order may differ in its last digit.
    loss = last if last and math.isclose(last, band.mean[index]) else float(band.mean[index])
    return {"best_val_loss": loss, "best_step": int(band.steps[index])}


def _memory(samples: Sequence[Sample]) -> Row:
    """The most that any seed needed."""
    memory = {
        key: max((n for s in samples if (n := s.memory.get(key)) is not None), default=None)
        for key in MEMORY_KEYS
    }
    return memory | {"needed_bytes": needed_bytes(memory)}


def _figures(samples: Sequence[Sample]) -> Row:
    return {
        figure_key(key): _mean(s.extras.get(key) for s in samples)
        for key in dict.fromkeys(key for sample in samples for key in sample.extras)
    }


def _mean(values: Iterable[Any], average: Callable[[list[Any]], float] = fmean) -> Any:
    known = [value for value in values if value is not None]
    if not known:
        return None
    # Averaging equal values can change their last digit, which an lr of 0.001 must keep.
    if len(set(known)) == 1:
        return known[0]
    try:
        return average(known)
    except OverflowError:  # of their sum, which the exact and slower mean does not round
        return mean(known)
