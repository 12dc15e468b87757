"""The report's charts: which a group gets, which cells each shows, and their complete specs."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import altair as alt

from optlab.analysis.group import Group
from optlab.report import chart_specs as draw
from optlab.report.advice import report_advice
from optlab.report.chart_data import ChartRecord, chart_records, ranked

LINES, BARS = 10, 48
_LARGEST_MAP = 1200


def theme(ink: str, faint: str) -> dict[str, Any]:
    font = "system-ui, -apple-system, Segoe UI, Helvetica, Arial, sans-serif"
    text = {"labelColor": ink, "titleColor": ink, "labelFontSize": 11, "titleFontWeight": "normal"}
    legend = {"orient": "bottom", "columns": 2, "title": None, "labelLimit": 260, "symbolLimit": 60}
    return {
        "font": font,
        "view": {"stroke": None},
        "axis": text | dict.fromkeys(("gridColor", "domainColor", "tickColor"), faint),
        "axisYDiscrete": {"labelLimit": 260, "labelPadding": 6},
        "legend": text | legend,
        "title": {"color": ink, "subtitleColor": ink, "anchor": "start", "offset": 12},
        "text": {"color": ink, "fontSize": 11},
        "rule": {"color": ink},
        "tick": {"color": ink},
    }


# A white background keeps a picture legible on a dark page too.
ON_PAPER = {"config": theme("#1f2933", "#dde2e7"), "background": "white"}


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    draw: Callable[[], Any]
    needs: tuple[str, ...]
    """The record keys that a cell must have to be drawn."""
    kind: Literal["lines", "rows", "stacks", "front", "map"] = "lines"
    most: int | None = None
    source: str = "cells"
    distinct: str = "label"
    """Of the records that are equal in this key, the first is drawn."""

    @cached_property
    def spec(self) -> dict[str, Any]:
        spec = self.draw().to_dict(validate=False)
        return {key: value for key, value in spec.items() if key not in ("config", "$schema")}

    def usable(self, records: list[ChartRecord]) -> list[ChartRecord]:
        firsts: dict[Any, ChartRecord] = {}
        for record in records:
            values = [record.get(key) for key in self.needs]
            if not any(value is False or value in (None, [], "") for value in values):
                firsts.setdefault(record[self.distinct], record)
        return list(firsts.values())

    def choose(self, usable: list[ChartRecord]) -> list[ChartRecord]:
        """The first records, with the baseline among them. charts.js mirrors this and `usable`."""
        if self.most is None or len(usable) <= self.most:
            return usable
        late = [record for record in usable[self.most :] if record["baseline"]]
        return usable[: self.most - len(late)] + late


_SEEDS = "The line is the mean, and the band spans the seeds."
_GAP = "Below zero is better than the baseline on the same seed. The band spans the seeds."
_FRONT = "No cell in this chart beats a numbered one on both axes."
_MAP = "Darker is better, by rank among the cells in this chart."
_gap_curves = partial(draw.curves, "gap", "loss minus the baseline's")
_val_curves = partial(draw.curves, "val", "validation loss")
# fmt: off
FIGURES = (
    Chart("race", "The search's race", "Each point is an update rule's best trial on one seed, "
          "with its whole schedule fitted into that share. A line ends where the rule was dropped.",
          draw.race, ("points",), source="race"),
    Chart("gaps", "Final loss, against the baseline", "Left of zero is better. The bar is the 95% "
          "interval, which needs two seeds.", draw.gaps, ("loss_gap",), "rows", BARS),
    Chart("gap-steps", "Gap to the baseline during training", _GAP,
          partial(_gap_curves, draw.STEP), ("gap_at",), most=LINES),
    Chart("gap-budget", "Gap to the baseline during training", _GAP,
          partial(_gap_curves, draw.SHARE), ("gap_at",), most=LINES),
    Chart("loss-time", "Validation loss against time", f"{_SEEDS} Compiling counts, unless a "
          "budget of seconds leaves it out. Emulated cells are not drawn.",
          partial(_val_curves, draw.SECONDS), ("val_at", "timed"), most=LINES),
    Chart("loss-steps", "Validation loss against steps", _SEEDS,
          partial(_val_curves, draw.STEP), ("val_at",), most=LINES),
    Chart("pareto-memory", "Pareto front: loss against memory", _FRONT,
          partial(draw.pareto, "peak", "peak memory", "loss", "loss"), ("peak", "loss"), "front"),
    Chart("pareto-speed", "Pareto front: loss against step time", _FRONT,
          partial(draw.pareto, "ms", "step time (ms)", "loss", "loss"), ("ms", "loss", "timed"),
          "front"),
    Chart("pareto-cost", "Pareto front: step time against memory", _FRONT,
          partial(draw.pareto, "peak", "peak memory", "ms", "step time (ms)"),
          ("ms", "peak", "timed"), "front"),
    Chart("lr", "Sensitivity to lr", "Tuning trials, on one seed. A line joins those that differ "
          "in lr alone, and the large point was chosen. A cross failed, or ended above the "
          "untrained loss. Cells that share a tuning are drawn once.",
          draw.sensitivity, ("trials",), most=LINES, distinct="tuning"),
    Chart("train-loss", "Training loss", _SEEDS,
          partial(draw.curves, "train", "training loss", draw.STEP), ("train_at",), most=LINES),
    Chart("memory", "Memory by component", "The tick is the peak. The components need not all "
          "be alive at once.", draw.memory, ("weights",), "stacks", BARS),
    Chart("time-split", "Where a step's time goes", "From the timed steps. Emulated cells are not "
          "drawn.", draw.time_split, ("optimizer", "timed"), "stacks", BARS),
    Chart("throughput", "Throughput", "In samples, or else steps. The rule spans the seeds; "
          "a pale bar is not ranked.", draw.throughput, ("rate",), "rows", BARS),
    Chart("map-loss", "The matrix by loss", _MAP, partial(draw.heat_map, "loss"), ("row",), "map"),
    Chart("map-speed", "The matrix by step time", f"{_MAP} A starred time is not ranked.",
          partial(draw.heat_map, "ms"), ("row",), "map"),
)
# fmt: on


def figures_for(group: Group, data: dict[str, list[ChartRecord]]) -> list[Chart]:
    """The charts for which a group has data, and which mean something under its budget."""
    cells, cell = data["cells"], group.baseline.cell
    has_loss = any(record.get("loss") is not None for record in cells)
    in_steps = cell is None or cell.train.budget == "steps"
    mapped = len(cells) <= _LARGEST_MAP
    wanted = {
        "gap-steps": in_steps,
        "gap-budget": not in_steps,
        # At equal time the loss has already paid for a slow step.
        "pareto-speed": not group.equal_seconds,
        "pareto-cost": not has_loss,
        "map-loss": mapped and has_loss,
        "map-speed": mapped and any(record.get("ms") for record in cells),
    }
    return [
        figure
        for figure in FIGURES
        if wanted.get(figure.name, True)
        and len(figure.usable(data[figure.source])) > figure.name.startswith(("pareto", "gap"))
    ]


def parameters(records: list[ChartRecord]) -> dict[str, Any]:
    """What a spec reads beside its data. charts.js mirrors this."""
    return {
        "labels": [record["label"] for record in records],
        "lines": max(len(record.get("column", "").split(" ")) for record in records),
        "focus": "",
    }


def _legend(records: list[ChartRecord]) -> dict[str, Any]:
    """A layer that draws only a legend. It goes first, or the legend takes another layer's opacity.

    charts.js mirrors this.
    """
    labels = [record["label"] for record in records]
    look = {"symbolType": "stroke", "symbolSize": 600, "symbolStrokeWidth": 2}
    encoding = {
        channel: {"field": "label", "legend": look}
        | {"scale": {"domain": labels, "range": [record[key] for record in records]}}
        for channel, key in (("color", "color"), ("strokeDash", "dash"))
    }
    mark = {"type": "line", "opacity": 1}
    return {"transform": [{"filter": "false"}], "mark": mark, "encoding": encoding}


def standalone_specs(group: Group, width: int = 520) -> dict[str, dict[str, Any]]:
    """A group's charts by name, as complete Vega-Lite specs with data, title and legend."""
    data = chart_records(group, ranked(report_advice(group)), len(group.entries))
    specs = {}
    for figure in figures_for(group, data):
        usable = figure.usable(data[figure.source])
        records = figure.choose(usable)
        caption = figure.caption
        if len(records) < len(usable):
            caption += f" Showing {len(records)} of {len(usable):,} cells."
        params = [{"name": name, "value": value} for name, value in parameters(records).items()]
        title = {"text": figure.title, "subtitle": textwrap.wrap(caption, width // 6)}
        own: dict[str, Any] = {"title": title, "datasets": {"cells": records}, "params": params}
        if figure.kind == "lines":
            own["layer"] = [_legend(records), *figure.spec["layer"]]
        specs[figure.name] = (
            {"$schema": alt.SCHEMA_URL, "width": width} | figure.spec | ON_PAPER | own
        )
    return specs
