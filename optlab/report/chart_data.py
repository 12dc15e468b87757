"""Chart data: one compact record for each cell, and the points that tuning tried."""

import math
from typing import Any

import numpy as np

from optlab.analysis.entry import Entry
from optlab.analysis.group import Group
from optlab.analysis.recommend import Recommendation
from optlab.analysis.rows import PHASES
from optlab.analysis.target import compile_seconds
from optlab.analysis.units import as_bytes, as_loss, as_seconds
from optlab.catalog import AXES, SETTING_AXES
from optlab.report.text import for_chart

ChartRecord = dict[str, Any]
COMPONENTS = {
    "weights": "weight_bytes",
    "gradients": "grad_bytes",
    "state": "state_bytes",
    "activations": "activation_bytes",
}
_POINTS_IN_ALL = 40_000


def ranked(advice: Recommendation) -> list[Entry]:
    """The winner, the cells that have not lost, and the rest from the runner-up down."""
    return [*advice.contenders, *advice.lost]


def cell_records(group: Group, entries: list[Entry], cells_in_all: int) -> list[ChartRecord]:
    """Curves get fewer points as the report gets more cells."""
    points = max(6, min(120, _POINTS_IN_ALL // cells_in_all))
    places = _places(group)
    return [_record(group, entry, points) | places.get(entry, {}) for entry in entries]


def _record(group: Group, entry: Entry, points: int) -> ChartRecord:
    row = entry.row
    record: ChartRecord = {
        "label": for_chart(entry.label),
        "status": for_chart(entry.status),
        "ok": entry.ok,
        "baseline": entry is group.baseline,
    }
    if not entry.ok:
        return record | {"reason": for_chart(entry.reason or "")}
    seconds, peak = row["step_seconds"], row["peak_bytes"]
    record |= {
        "timed": not group.why_untimed(entry),
        "loss": _short(row["val_loss"]),
        "loss_text": "" if row["val_loss"] is None else as_loss(row["val_loss"]),
        "ms": _short(seconds and seconds * 1000),
        "ms_text": as_seconds(seconds) + "*" * bool(group.why_untimed(entry)) if seconds else "",
        "peak": peak,
        "peak_text": "" if peak is None else as_bytes(peak),
        "compile": _short(compile_seconds(entry)),
    }
    record |= {name: row[key] for name, key in COMPONENTS.items()}
    for phase in PHASES:
        share = row[f"{phase}_share"]
        record[phase] = _short(share * seconds * 1000) if share and seconds else None
    if seconds:
        rates = [
            (s.samples_per_step or 1) / s.step_seconds for s in entry.samples if s.step_seconds
        ]
        rate = row["samples_per_second"] or 1 / seconds
        record |= {
            "rate": _short(rate),
            "slowest": _short(min(rates)),
            "fastest": _short(max(rates)),
        }
    return record | _curve(entry, "val", points) | _curve(entry, "train", points)


def _curve(entry: Entry, name: str, points: int) -> ChartRecord:
    band = entry.band(f"{name}_loss")
    keep = np.flatnonzero(np.isfinite(band.mean)) if band else np.array([], dtype=int)
    if band and len(keep) > 3 and band.steps[keep[0]] == 0:
        keep = keep[1:]  # The untrained model's loss would flatten the rest of the curve.
    if len(keep) > points:
        keep = keep[np.linspace(0, len(keep) - 1, points).round().astype(int)]
    series = {"steps": band.steps[keep].tolist() if band else []}
    for part in ("mean", "low", "high"):
        series[part] = [_short(y) for y in getattr(band, part)[keep].tolist()] if band else []
    return {f"{name}_{part}": values for part, values in series.items()}


def _short(value: float | None) -> float | None:
    return float(f"{value:.5g}") if value is not None and math.isfinite(value) else None


def _places(group: Group) -> dict[Entry, ChartRecord]:
    """Each cell's place in the matrix: the first axis that varies, against all the others."""
    values = {entry: entry.cell.labels if entry.cell else entry.names for entry in group.entries}
    axes = (*AXES, *SETTING_AXES)
    varied = [axis for axis in axes if len({own.get(axis) for own in values.values()}) > 1]
    places = {
        entry: (
            for_chart(str(own.get(varied[0]))),
            for_chart(" ".join(str(own.get(axis)) for axis in varied[1:])),
        )
        for entry, own in values.items()
        if varied
    }
    if len(set(places.values())) < len(group.entries):
        # Cells that no axis tells apart would hide each other.
        places = {entry: (for_chart(entry.label), "") for entry in group.entries}
    return {
        entry: {"row": row, "column": column, "order": order}
        for order, (entry, (row, column)) in enumerate(places.items())
    }


def tuning_records(group: Group) -> list[ChartRecord]:
    """For each tuning, the best loss at each lr over whatever else was tuned."""
    tunings = {id(entry.tuning): entry for entry in reversed(group.entries) if entry.tuning}
    entries = list(reversed(tunings.values()))
    names = [entry.tuning.optimizer for entry in entries if entry.tuning]
    records = []
    for entry, name in zip(entries, names, strict=True):
        assert entry.tuning
        best: dict[float, float | None] = {}
        for options, loss in entry.tuning.points:
            lr = options.get("lr")
            if isinstance(lr, int | float) and lr > 0:
                known = [x for x in (best.get(lr), loss) if x is not None]
                best[lr] = min(known, default=None)
        label = for_chart(name if names.count(name) == 1 else entry.label)
        chosen = entry.tuning.best.get("lr")
        records += [
            {"label": label, "lr": lr, "loss": _short(loss), "chosen": lr == chosen}
            for lr, loss in sorted(best.items())
        ]
    return records


def race_records(group: Group) -> list[ChartRecord]:
    """For a search, each update rule's gap to the baseline at each budget that it reached."""
    search = group.baseline.run.search if group.baseline.run else None
    points = search.race if search else []
    baseline = {each.share: each.loss for each in points if each.label == group.baseline.label}
    return [
        {
            "label": for_chart(each.label),
            "share": each.share,
            "steps": each.steps,
            "loss": _short(each.loss),
            "gap": _short(each.loss - baseline[each.share]),
        }
        for each in sorted(points, key=lambda each: (-each.share, each.loss))
        if each.share in baseline
    ]


def chart_records(
    group: Group, order: list[Entry], cells_in_all: int
) -> dict[str, list[ChartRecord]]:
    """The data of a group's charts, by their `source`."""
    cells = cell_records(group, order, cells_in_all)
    return {"cells": cells, "tuning": tuning_records(group), "race": race_records(group)}
