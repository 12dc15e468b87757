"""The charts, as Vega-Lite specifications without their data.

Each reads the data set `cells` and the parameter `labels`, so the page can redraw it for any choice
of cells, and Markdown draws the same one as SVG.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import altair as alt

from optlab.analysis.group import Group
from optlab.analysis.rows import PHASES
from optlab.report.advice import report_advice
from optlab.report.chart_data import COMPONENTS, ChartRecord, chart_records, ranked

# Okabe and Ito's colours, with a grey and a darker yellow that show on light and dark alike.
# Dashes differ too, so that no line is known by its colour alone.
COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#8C8C8C", "#B8A400"]
DASHES = [[1, 0], [7, 3], [2, 2], [9, 3, 2, 3], [4, 4]]
LINES, BARS = 10, 24
_LARGEST_MAP = 1200
_LABELS = alt.ExprRef("labels")
_BYTES = "format(datum.value, '~s') + 'B'"
_ROWS = alt.Step(22)


def theme(ink: str, faint: str) -> dict[str, Any]:
    font = "system-ui, -apple-system, Segoe UI, Helvetica, Arial, sans-serif"
    text = {"labelColor": ink, "titleColor": ink, "labelFontSize": 11, "titleFontWeight": "normal"}
    return {
        "font": font,
        "view": {"stroke": None},
        "axis": text | dict.fromkeys(("gridColor", "domainColor", "tickColor"), faint),
        "legend": text | {"orient": "bottom", "labelLimit": 230, "title": None},
        "title": {"color": ink, "anchor": "start"},
        "text": {"color": ink, "fontSize": 11},
        "rule": {"color": ink},
        "tick": {"color": ink},
    }


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    draw: Callable[[], Any]
    needs: tuple[str, ...]
    """The record keys that a cell must have to be drawn."""
    most: int | None = None
    source: str = "cells"
    wide: bool = False

    @cached_property
    def spec(self) -> dict[str, Any]:
        spec = self.draw().to_dict(validate=False)
        return {key: value for key, value in spec.items() if key not in ("config", "$schema")}

    def choose(self, records: list[ChartRecord]) -> list[ChartRecord]:
        """The first drawable records, always including the baseline. page.js mirrors this."""
        usable = [r for r in records if all(r.get(key) not in (None, [], "") for key in self.needs)]
        usable = [r for r in usable if r.get("timed") or "timed" not in self.needs]
        if self.most is None or len(usable) <= self.most:
            return usable
        late = [record for record in usable[self.most :] if record["baseline"]]
        return usable[: self.most - len(late)] + late


def _cells() -> Any:
    return alt.Chart(alt.NamedData("cells"))


def _series(listed: str = "labels") -> dict[str, Any]:
    look = {"columns": 2, "symbolType": "stroke", "symbolSize": 500, "symbolOpacity": 1}
    legend = alt.Legend(values=alt.ExprRef(listed), **look)
    return {
        "color": alt.Color("label:N", scale=alt.Scale(domain=_LABELS, range=COLORS), legend=legend),
        "strokeDash": alt.StrokeDash(
            "label:N", scale=alt.Scale(domain=_LABELS, range=DASHES), legend=legend
        ),
    }


def _loss(field: str, title: str) -> Any:
    return alt.Y(f"{field}:Q", title=title, scale=alt.Scale(zero=False))


def _curves(name: str, title: str, against_time: bool = False) -> Any:
    parts = ["steps", "mean", "low", "high"]
    base = _cells().transform_flatten([f"{name}_{part}" for part in parts], as_=parts)
    x = alt.X("steps:Q", title="step", axis=alt.Axis(tickCount=6, tickMinStep=1))
    if against_time:
        # Cells are dropped here, so that the others keep the colours of the chart beside it.
        base = base.transform_filter("datum.timed")
        base = base.transform_calculate(seconds="datum.compile + datum.steps * datum.ms / 1000")
        x = alt.X("seconds:Q", title="seconds, with compiling", axis=alt.Axis(tickCount=6))
    series = _series("timed" if against_time else "labels")
    hints = ["label:N", "steps:Q", *(f"{part}:Q" for part in parts[1:])]
    y = _loss("mean", title)
    layers = [
        base.mark_area(opacity=0.12).encode(x, _loss("low", title), series["color"], y2="high:Q"),
        base.mark_line(strokeWidth=2).encode(x, y, **series),
        base.mark_circle(size=24, opacity=1 if name == "val" else 0).encode(
            x, y, series["color"], tooltip=hints
        ),
    ]
    return alt.layer(*layers).properties(height=260)


def _by_label() -> Any:
    axis = alt.Axis(labelLimit=220, ticks=False, labelPadding=6)
    return alt.Y("label:N", title=None, scale=alt.Scale(domain=_LABELS), axis=axis)


def _stack(parts: list[str], x: Any) -> Any:
    return (
        _cells()
        .transform_fold(parts, as_=["part", "amount"])
        .transform_filter("isValid(datum.amount)")
        .transform_calculate(place=f"indexof({parts!r}, datum.part)")
        .mark_bar(height=14)
        .encode(
            x,
            _by_label(),
            color=alt.Color("part:N", scale=alt.Scale(domain=parts, range=COLORS)),
            order="place:Q",
            tooltip=["label:N", "part:N", alt.Tooltip("amount:Q", format=",")],
        )
    )


def _memory() -> Any:
    x = alt.X("amount:Q", title=None, axis=alt.Axis(labelExpr=_BYTES, tickCount=5))
    peaks = _cells().transform_filter("isValid(datum.peak)").mark_tick(thickness=2, size=18)
    hints = ["label:N", alt.Tooltip("peak_text:N", title="peak")]
    peaks = peaks.encode(alt.X("peak:Q"), _by_label(), tooltip=hints)
    return alt.layer(_stack(list(COMPONENTS), x), peaks).properties(height=_ROWS)


def _split() -> Any:
    x = alt.X("amount:Q", title="milliseconds", axis=alt.Axis(tickCount=5))
    return _stack(list(PHASES), x).properties(height=_ROWS)


def _throughput() -> Any:
    base = _cells().encode(_by_label(), tooltip=["label:N", alt.Tooltip("rate:Q", format=",")])
    x = alt.X("rate:Q", title="per second", axis=alt.Axis(tickCount=5))
    opacity = alt.condition("datum.timed", alt.value(1), alt.value(0.3))
    bars = base.mark_bar(height=14, color=COLORS[4]).encode(x, opacity=opacity)
    seeds = base.mark_rule(strokeWidth=2).encode(
        alt.X("slowest:Q", title=x["title"]), x2="fastest:Q"
    )
    return alt.layer(bars, seeds).properties(height=_ROWS)


def _pareto(across: str, title: str, up: str, up_title: str) -> Any:
    def axis(field: str) -> Any:
        labels = _BYTES if field == "peak" else "format(datum.value, ',.5~g')"
        return alt.Axis(tickCount=5, labelExpr=labels)

    base = (
        _cells()
        .transform_window(
            least=f"min({up})",
            sort=[alt.SortField(across), alt.SortField(up)],
            frame=[None, 0],
            ignorePeers=True,
        )
        .transform_window(before="lag(least)", sort=[alt.SortField(across), alt.SortField(up)])
        .transform_calculate(front=f"!isValid(datum.before) || datum.{up} < datum.before")
        .encode(
            alt.X(f"{across}:Q", title=title, axis=axis(across)).scale(zero=False, padding=24),
            alt.Y(f"{up}:Q", title=up_title, axis=axis(up)).scale(zero=False, padding=24),
        )
    )
    hints = [alt.Tooltip(f"{key}_text:N", title=key) for key in (across, up)]
    # Labels beside the points would overlap, so the points get numbers and the legend the labels.
    front = (
        base.transform_filter("datum.front")
        .transform_window(number="row_number()", sort=[alt.SortField(across)])
        .transform_calculate(name="datum.number + '  ' + datum.label")
    )
    names = alt.Color(
        "name:N",
        sort=alt.EncodingSortField("number", op="min"),
        scale=alt.Scale(range=COLORS[:1]),
        legend=alt.Legend(columns=2, symbolLimit=16, symbolSize=60),
    )
    hints = ["label:N", *hints]
    return alt.layer(
        base.mark_point(size=45, color=COLORS[6]).encode(tooltip=hints),
        front.mark_line(interpolate="step-after", color=COLORS[0], strokeWidth=1.5),
        front.mark_circle(size=260, opacity=1, stroke="white", strokeWidth=0.6).encode(names),
        front.mark_text(color="white", fontSize=10).encode(text="number:Q", tooltip=hints),
    ).properties(height=260)


def _sensitivity() -> Any:
    series = _series()
    x = alt.X("lr:Q", title="lr", scale=alt.Scale(type="log"), axis=alt.Axis(format="~e"))
    base = _cells().encode(x, series["color"], tooltip=["label:N", "lr:Q", "loss:Q"])
    ran = base.transform_filter("isValid(datum.loss)").encode(_loss("loss", "validation loss"))
    failed = base.transform_filter("!isValid(datum.loss)")
    return alt.layer(
        ran.mark_line(strokeWidth=2).encode(strokeDash=series["strokeDash"]),
        ran.mark_circle(opacity=1).encode(
            size=alt.condition("datum.chosen", alt.value(170), alt.value(25))
        ),
        failed.mark_point(shape="cross", angle=45, size=150, filled=True).encode(y=alt.value(6)),
    ).properties(height=260)


def _race() -> Any:
    series = _series()
    axis = alt.Axis(values=[1 / 8, 1 / 4, 1 / 2, 1], format=".1~%")
    x = alt.X(
        "share:Q", title="share of the budget", scale=alt.Scale(type="log", padding=12), axis=axis
    )
    hints = ["label:N", "steps:Q", "loss:Q", "gap:Q"]
    base = _cells().encode(x, _loss("gap", "loss minus the baseline's"), series["color"])
    return alt.layer(
        base.mark_line(strokeWidth=2).encode(strokeDash=series["strokeDash"]),
        base.mark_circle(size=40, opacity=1).encode(tooltip=hints),
    ).properties(height=260)


def _heat(field: str) -> Any:
    order = alt.EncodingSortField("order", op="min")
    columns = alt.Axis(
        orient="top", labelAngle=0, labelExpr="split(datum.value, ' ')", labelLimit=80,
        labelBaseline="bottom", ticks=False, domain=False, labelOverlap=False,
        labelPadding=alt.ExprRef("12 * lines - 7"),
    )  # fmt: skip
    base = _cells().encode(
        alt.X("column:N", title=None, sort=order, axis=columns),
        alt.Y("row:N", title=None, sort=order, axis=alt.Axis(ticks=False, domain=False)),
    )
    # Colour by rank, since one outlier would give all other cells the same colour.
    rated = f"datum.ok && isValid(datum.{field})" + " && datum.timed" * (field == "ms")
    good = base.transform_filter(rated).transform_window(
        shade="percent_rank()", sort=[alt.SortField(field)]
    )
    rest = base.transform_filter(f"!({rated})").transform_calculate(
        text=f"datum.ok ? datum.{field}_text : datum.status", reason="datum.reason || ''"
    )
    shades = alt.Scale(domain=[0, 1], range=["#0b4f82", "#deebf7"], interpolate="lab")
    ink = alt.condition("datum.shade < 0.42", alt.value("#ffffff"), alt.value("#111111"))
    hints = ["label:N", "status:N", "reason:N"]
    return alt.layer(
        good.mark_rect().encode(alt.Color("shade:Q", scale=shades, legend=None), tooltip="label:N"),
        good.mark_text().encode(text=f"{field}_text:N", color=ink, tooltip="label:N"),
        rest.mark_rect(color=COLORS[6], opacity=0.12).encode(tooltip=hints),
        rest.mark_text(fontStyle="italic").encode(text="text:N", tooltip=hints),
    ).properties(width=alt.Step(84), height=alt.Step(24))


_SEEDS = "The line is the mean, and the band spans the seeds."
_FRONT = "No cell beats a numbered one on both axes."
_MAP = "Darker is better, by rank. Refused and failed cells show their status."
# fmt: off
FIGURES = (
    Chart("race", "The race", "Each point is a tuned, complete schedule on one seed. A line ends "
           "where its rule was dropped.", _race, ("gap",), source="race"),
    Chart("loss-steps", "Validation loss against steps", _SEEDS,
           lambda: _curves("val", "validation loss"), ("val_steps",), LINES),
    Chart("loss-time", "Validation loss against time",
           f"{_SEEDS} Evaluations and unranked speeds are left out.",
           lambda: _curves("val", "validation loss", True), ("val_steps",), LINES),
    Chart("pareto-memory", "Pareto front: loss against memory", _FRONT,
           lambda: _pareto("peak", "peak memory", "loss", "loss"), ("peak", "loss")),
    Chart("pareto-speed", "Pareto front: loss against step time", _FRONT,
           lambda: _pareto("ms", "milliseconds a step", "loss", "loss"), ("ms", "loss", "timed")),
    Chart("pareto-cost", "Pareto front: step time against memory", _FRONT,
           lambda: _pareto("peak", "peak memory", "ms", "milliseconds"), ("ms", "peak", "timed")),
    Chart("memory", "Memory by component", "The tick is the peak. The components need not all "
           "be alive at once.", _memory, ("weights",), BARS),
    Chart("time-split", "Where a step's time goes", "From the timed steps.",
           _split, ("optimizer",), BARS),
    Chart("throughput", "Throughput", "In samples, or else steps. The rule spans the seeds; "
           "a pale bar is not ranked.", _throughput, ("rate",), BARS),
    Chart("train-loss", "Training loss", _SEEDS,
           lambda: _curves("train", "training loss"), ("train_steps",), LINES),
    Chart("lr", "Sensitivity to lr", "On the tuning seed. The large point was chosen; "
           "a cross at the top failed.", _sensitivity, ("lr",), source="tuning"),
    Chart("map-loss", "The matrix by loss", _MAP, lambda: _heat("loss"), ("row",), wide=True),
    Chart("map-speed", "The matrix by step time", f"{_MAP} A starred time is not ranked.",
           lambda: _heat("ms"), ("row",), wide=True),
)
# fmt: on


def figures_for(data: dict[str, list[ChartRecord]]) -> list[Chart]:
    """The charts for which a group has data."""
    cells = data["cells"]
    has_loss = any(cell.get("loss") is not None for cell in cells)
    mapped = 1 < len(cells) <= _LARGEST_MAP
    wanted = {
        "loss-time": any(cell.get("timed") for cell in cells),
        "pareto-cost": not has_loss,
        "map-loss": mapped and has_loss,
        "map-speed": mapped and any(cell.get("ms") for cell in cells),
    }
    return [
        figure
        for figure in FIGURES
        if wanted.get(figure.name, True)
        and len(figure.choose(data[figure.source])) > figure.name.startswith("pareto")
    ]


def with_data(figure: Chart, records: list[ChartRecord]) -> dict[str, Any]:
    """A complete Vega-Lite spec with its data. page.js mirrors this."""
    labels = list(dict.fromkeys(record["label"] for record in records))
    lines = max(len(record.get("column", "").split(" ")) for record in records)
    timed = [record["label"] for record in records if record.get("timed")]
    values = {"labels": labels, "lines": lines, "timed": timed}
    params = [{"name": name, "value": value} for name, value in values.items()]
    return figure.spec | {"datasets": {"cells": records}, "params": params}


def standalone_specs(group: Group, width: int = 520) -> dict[str, dict[str, Any]]:
    """A group's charts by name, as complete Vega-Lite specs with data, title and legend."""
    data = chart_records(group, ranked(report_advice(group)), len(group.entries))
    # A white background keeps the picture legible on a dark page too.
    look = {"config": theme("#1f2933", "#dde2e7"), "background": "white"}
    return {
        figure.name: {"$schema": alt.SCHEMA_URL, "width": width}
        | with_data(figure, figure.choose(data[figure.source]))
        | look
        | {"title": {"text": figure.title, "subtitle": figure.caption}}
        for figure in figures_for(data)
    }
