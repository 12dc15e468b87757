"""Chart data: one compact record for each cell, and for each update rule in a search's race."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from optlab.analysis.entry import Entry
from optlab.analysis.group import Group
from optlab.analysis.recommend import Recommendation
from optlab.analysis.rows import PHASES
from optlab.analysis.target import seconds_at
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
GREY = "#8C8C8C"
# Mostly Okabe and Ito's colours, which show on light and dark alike. Dashes differ too, so that
# no line is known by its colour alone, and 55 cells each have a look of their own.
COLORS = [
    *("#1479BD", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00"),
    *("#8E5BD9", "#B8A400", "#D6246E", "#9C6644", "#12B5B0"),
]
DASHES = [[1, 0], [7, 3], [2, 2], [9, 3, 2, 3], [4, 4]]
_POINTS_IN_ALL = 40_000


def ranked(advice: Recommendation) -> list[Entry]:
    """The winner, the cells that have not lost, and the rest from the runner-up down."""
    return [*advice.contenders, *advice.lost]


def chart_records(
    group: Group, order: list[Entry], cells_in_all: int
) -> dict[str, list[ChartRecord]]:
    """The data of a group's charts, by their `source`. More cells get fewer points on a curve."""
    points = max(6, min(120, _POINTS_IN_ALL // cells_in_all))
    places, tunings = _places(group), _tunings(group)
    cells = [
        _record(group, entry, points) | places.get(entry, {}) | tunings.get(entry, {})
        for entry in order
    ]
    race = _race(group)
    _give_looks([*cells, *race])
    return {"cells": cells, "race": race}


def _give_looks(records: list[ChartRecord]) -> None:
    """One colour and dash for each label, whatever chart it is in. The baseline is grey."""
    others = dict.fromkeys(record["label"] for record in records if not record["baseline"])
    looks = {
        label: {"color": COLORS[index % len(COLORS)], "dash": DASHES[index % len(DASHES)]}
        for index, label in enumerate(others)
    }
    for record in records:
        record |= looks.get(record["label"], {"color": GREY, "dash": DASHES[0]})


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
        "start": _short(seconds and seconds_at(entry, 0)),
        "call": row["loss_call"],
    }
    record |= {key: _short(row[key]) for key in ("loss_gap", "loss_gap_low", "loss_gap_high")}
    if entry is group.baseline and entry.losses:
        record["loss_gap"] = 0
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
    curves = _curve(entry, "val", points) | _curve(entry, "train", points)
    return record | curves | _gap_curve(group, entry, points)


def _curve(entry: Entry, name: str, points: int) -> ChartRecord:
    band = entry.band(f"{name}_loss")
    keep = np.flatnonzero(np.isfinite(band.mean)) if band else np.array([], dtype=int)
    if band and len(keep) > 3 and band.steps[keep[0]] == 0:
        keep = keep[1:]  # The untrained model's loss would flatten the rest of the curve.
    if band is None:
        return {}
    return _series(name, band.steps[keep], [y[keep] for y in band[1:]], points)


def _series(name: str, at: np.ndarray, lines: Iterable[np.ndarray], points: int) -> ChartRecord:
    """A mean, a lowest and a highest line, thinned to so many points."""
    keep = np.linspace(0, len(at) - 1, min(points, len(at))).round().astype(int)
    return {f"{name}_at": at[keep].tolist()} | {
        f"{name}_{part}": [_short(y) for y in line[keep].tolist()]
        for part, line in zip(("mean", "low", "high"), lines, strict=True)
    }


def _gap_curve(group: Group, entry: Entry, points: int) -> ChartRecord:
    """The validation loss minus the baseline's on the same seed, where both have one."""
    baseline = group.baseline
    if not (entry.comparable and baseline.comparable and entry.cell and baseline.cell):
        return {}
    train = entry.cell.train
    shares = train.budget != "steps"
    stretch = baseline.cell.train.steps / train.steps if shares else 1
    theirs = {sample.seed: sample.curves.get("val_loss") for sample in baseline.samples}
    pairs = [
        (own, other)
        for sample in entry.samples
        if (own := sample.curves.get("val_loss")) is not None
        and (other := theirs.get(sample.seed)) is not None
        and other.steps.any()
    ]
    band = entry.band("val_loss")
    if not pairs or band is None:
        return {}
    # The baseline is interpolated between its evaluations, but not from the untrained model's,
    # after which the loss falls too steeply. 5% allows for rounding to whole steps.
    trained = pairs[0][1].steps[pairs[0][1].steps > 0]
    at = band.steps[(band.steps * stretch >= 0.95 * trained[0])]
    at = at[(at * stretch).round() <= trained[-1]]
    gaps = np.array(
        [
            np.interp(at, own.steps, own.values)
            - np.interp(at * stretch, other.steps[other.steps > 0], other.values[other.steps > 0])
            for own, other in pairs
        ]
    )
    at = (at / train.steps).round(4) if shares else at
    return _series("gap", at, (gaps.mean(axis=0), gaps.min(axis=0), gaps.max(axis=0)), points)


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
    if len(varied) < 2 or len(set(places.values())) < len(group.entries):
        return {}  # One column would repeat the table, and cells in one place hide each other.
    return {
        entry: {"row": row, "column": column, "order": order}
        for order, (entry, (row, column)) in enumerate(places.items())
    }


def _tunings(group: Group) -> dict[Entry, ChartRecord]:
    """Each tuned cell's trials. `tuning` is equal for the cells that share them."""
    numbers: dict[int, int] = {}
    return {
        entry: {"tuning": numbers.setdefault(id(entry.tuning), len(numbers)), "trials": trials}
        for entry in group.entries
        if (trials := _trials(entry))
    }


def _trials(entry: Entry) -> list[ChartRecord]:
    """The line joins trials that differ in lr alone, as a gain from another option is no lr's."""
    tuning, band = entry.tuning, entry.band("val_loss")
    if tuning is None:
        return []
    tried = [
        (options, loss)
        for options, loss in tuning.points
        if isinstance(options.get("lr"), int | float) and options["lr"] > 0
    ]
    rest = [repr(sorted((options | {"lr": 0}).items())) for options, _ in tried]
    line = max(reversed(rest), key=rest.count, default=None)
    # A trial that blew up would flatten the others.
    untrained = band.mean[0] if band and band.steps[:1].tolist() == [0] else math.inf
    learns = any(loss is not None and loss < untrained for _, loss in tried)
    return [
        {
            "lr": options["lr"],
            "loss": None if loss is None or (learns and loss > untrained) else _short(loss),
            "joined": others == line,
            "chosen": options == tuning.best,
            "others": for_chart(", ".join(f"{k}={v}" for k, v in options.items() if k != "lr")),
        }
        for (options, loss), others in zip(tried, rest, strict=True)
    ]


def _race(group: Group) -> list[ChartRecord]:
    """For a search, each update rule's gap to the baseline at each budget that it reached."""
    search = group.baseline.run.search if group.baseline.run else None
    points = search.race if search else []
    baseline = {each.share: each.loss for each in points if each.label == group.baseline.label}
    rules = defaultdict(list)
    for each in sorted(points, key=lambda each: (-each.share, each.loss)):
        if each.share in baseline:
            figures = {"loss": _short(each.loss), "gap": _short(each.loss - baseline[each.share])}
            rules[each.label].append({"share": each.share, "steps": each.steps} | figures)
    return [
        {"label": for_chart(label), "baseline": label == group.baseline.label, "points": reached}
        for label, reached in rules.items()
    ]
