"""How each kind of chart is drawn, in Vega-Lite and without data.

Each reads the data set `cells` and the parameters that `charts.parameters` gives, so the page can
redraw it for any choice of cells.
"""

from typing import Any

import altair as alt

from optlab.analysis.rows import PHASES
from optlab.report.chart_data import COMPONENTS, GREY

# Shades that no cell has, for the parts of a bar.
_PARTS = ["#33587F", "#6F9BC4", "#C4703F", "#B9CFC0"]
_LABELS = alt.ExprRef("labels")
_BYTES = "format(datum.value, '~s') + 'B'"
_ROWS = alt.Step(18)
_HEIGHT = 260
_CELL = alt.Tooltip("label:N", title="cell")
_COLOR = alt.Color("color:N", scale=None)
_LINE = {"strokeDash": alt.StrokeDash("dash:N", scale=None), "detail": "label:N"}
STEP = alt.X("at:Q", title="step", axis=alt.Axis(tickCount=6, tickMinStep=1))
SHARE = alt.X("at:Q", title="share of the budget", axis=alt.Axis(tickCount=5, format="%"))
SECONDS = alt.X("seconds:Q", title="seconds", axis=alt.Axis(tickCount=6))


def _cells() -> Any:
    return alt.Chart(alt.NamedData("cells"))


def _opacity(full: float = 1) -> Any:
    """Faint while the reader highlights another cell."""
    return alt.condition("!focus || datum.label == focus", alt.value(full), alt.value(full / 8))


def _loss(field: str, title: str) -> Any:
    return alt.Y(f"{field}:Q", title=title, scale=alt.Scale(zero=False))


def _hint(field: str, title: str, format: str = ".4~g") -> Any:
    return alt.Tooltip(f"{field}:Q", title=title, format=format)


def _targets(base: Any, hints: list[Any]) -> Any:
    """Unseen circles, larger than the points and so easier to point at."""
    return base.mark_circle(size=200, opacity=0).encode(tooltip=[_CELL, *hints])


def _zero(channel: str) -> Any:
    line = _cells().transform_aggregate(cells="count()").mark_rule(opacity=0.45)
    return line.encode(**{channel: alt.datum(0)})


def curves(name: str, title: str, x: Any) -> Any:
    parts = ["at", "mean", "low", "high"]
    base = _cells().transform_flatten([f"{name}_{part}" for part in parts], as_=parts)
    hints = [_hint("at", "share", ".0%") if x is SHARE else _hint("at", "step", ",")]
    if x is SECONDS:
        base = base.transform_calculate(seconds="datum.start + datum.at * datum.ms / 1000")
        hints.append(_hint("seconds", "seconds", ",.3r"))
    form = "+.3r" if name == "gap" else ".4r"
    hints += [_hint("mean", "gap" if name == "gap" else "loss", form)]
    hints += [_hint("low", "lowest seed", form), _hint("high", "highest", form)]
    base = base.encode(x, _loss("mean", title), _COLOR, detail="label:N")
    layers = [
        base.mark_area().encode(_loss("low", title), y2="high:Q", opacity=_opacity(0.1)),
        base.mark_line(strokeWidth=2).encode(**_LINE, opacity=_opacity()),
        base.mark_circle(size=0 if name == "train" else 24).encode(opacity=_opacity()),
        _targets(base, hints),
    ]
    return alt.layer(*[_zero("y")] * (name == "gap"), *layers).properties(height=_HEIGHT)


def _by_label() -> Any:
    axis = alt.Axis(ticks=False, domain=False)
    return alt.Y("label:N", title=None, scale=alt.Scale(domain=_LABELS), axis=axis)


def gaps() -> Any:
    title = "loss minus the baseline's"
    hints = [_hint("loss_gap", "gap", "+.3r"), "call:N"]
    x = alt.X("loss_gap:Q", title=title, axis=alt.Axis(tickCount=5))
    base = _cells().encode(x, _by_label(), _COLOR)
    ranges = base.transform_filter("isValid(datum.loss_gap_low)").mark_rule(strokeWidth=2)
    return alt.layer(
        _zero("x"),
        ranges.encode(
            alt.X("loss_gap_low:Q", title=title), x2="loss_gap_high:Q", opacity=_opacity()
        ),
        base.mark_circle(size=70).encode(opacity=_opacity(), tooltip=[_CELL, *hints]),
    ).properties(height=_ROWS)


def _stack(parts: list[str], x: Any, amount: Any) -> Any:
    return (
        _cells()
        .transform_fold(parts, as_=["part", "amount"])
        .transform_filter("isValid(datum.amount)")
        .transform_calculate(place=f"indexof({parts!r}, datum.part)")
        .mark_bar(height=12)
        .encode(
            x,
            _by_label(),
            color=alt.Color("part:N", scale=alt.Scale(domain=parts, range=_PARTS)).legend(
                columns=4, symbolOpacity=1
            ),
            opacity=_opacity(),
            order="place:Q",
            tooltip=[_CELL, "part:N", amount],
        )
    )


def memory() -> Any:
    x = alt.X("amount:Q", title=None, axis=alt.Axis(labelExpr=_BYTES, tickCount=5))
    peaks = _cells().transform_filter("isValid(datum.peak)").mark_tick(thickness=2, size=16)
    hints = [_CELL, alt.Tooltip("peak_text:N", title="peak")]
    peaks = peaks.encode(alt.X("peak:Q"), _by_label(), tooltip=hints)
    bars = _stack(list(COMPONENTS), x, _hint("amount", "bytes", ".3s"))
    return alt.layer(bars, peaks).properties(height=_ROWS)


def time_split() -> Any:
    x = alt.X("amount:Q", title="milliseconds", axis=alt.Axis(tickCount=5))
    return _stack(list(PHASES), x, _hint("amount", "ms", ",.3r")).properties(height=_ROWS)


def throughput() -> Any:
    base = _cells().encode(_by_label(), tooltip=[_CELL, _hint("rate", "per second", ",.3r")])
    x = alt.X("rate:Q", title="per second", axis=alt.Axis(tickCount=5))
    ranked = alt.condition("datum.timed", alt.value(1), alt.value(0.3))
    bars = base.mark_bar(height=12).encode(x, _COLOR, fillOpacity=ranked, opacity=_opacity())
    seeds = base.mark_rule(strokeWidth=2).encode(
        alt.X("slowest:Q", title=x["title"]), x2="fastest:Q"
    )
    return alt.layer(bars, seeds).properties(height=_ROWS)


def pareto(across: str, title: str, up: str, up_title: str) -> Any:
    def axis(field: str) -> Any:
        labels = _BYTES if field == "peak" else "format(datum.value, ',.5~g')"
        return alt.Axis(tickCount=5, labelExpr=labels)

    order = [alt.SortField(across), alt.SortField(up)]
    base = (
        _cells()
        .transform_window(least=f"min({up})", sort=order, frame=[None, 0], ignorePeers=True)
        .transform_window(before="lag(least)", sort=order)
        .transform_calculate(front=f"!isValid(datum.before) || datum.{up} < datum.before")
        .encode(
            alt.X(f"{across}:Q", title=title, axis=axis(across)).scale(zero=False, padding=24),
            alt.Y(f"{up}:Q", title=up_title, axis=axis(up)).scale(zero=False, padding=24),
        )
    )
    # Labels beside the points would overlap, so the points get numbers and the legend the labels.
    front = (
        base.transform_filter("datum.front")
        .transform_window(number="row_number()", sort=[alt.SortField(across)])
        .transform_calculate(name="datum.number + '  ' + datum.label")
    )
    names = alt.Shape(
        "name:N",
        sort=alt.EncodingSortField("number", op="min"),
        scale=alt.Scale(range=["circle"]),
        legend=alt.Legend(columns=2, symbolLimit=16, symbolSize=0),
    )
    look = {"color": _COLOR, "opacity": _opacity()}
    hints = [
        alt.Tooltip(f"{across}_text:N", title=title),
        alt.Tooltip(f"{up}_text:N", title=up_title),
    ]
    return alt.layer(
        front.mark_line(interpolate="step-after", color=GREY, strokeWidth=1),
        base.mark_circle(size=45).encode(**look),
        front.mark_point(size=260, filled=True).encode(names, **look),
        front.mark_text(color="white", fontSize=10, fontWeight="bold").encode(text="number:Q"),
        _targets(base, hints),
    ).properties(height=_HEIGHT)


def _unpacked(key: str, *fields: str) -> Any:
    """A row for each item of a record's list."""
    unpack = {field: f"datum.item.{field}" for field in fields}
    return _cells().transform_flatten([key], as_=["item"]).transform_calculate(**unpack)


def sensitivity() -> Any:
    x = alt.X(
        "lr:Q",
        scale=alt.Scale(type="log", padding=12, nice=False),
        axis=alt.Axis(format="~e", tickCount=5),
    )
    base = _unpacked("trials", "lr", "loss", "others").encode(x, _COLOR)
    ran = base.transform_filter("isValid(datum.loss)").encode(_loss("loss", "validation loss"))
    failed = base.transform_filter("!isValid(datum.loss)").encode(y=alt.value(0))
    size = alt.condition("datum.item.chosen", alt.value(170), alt.value(22))
    lr, others = _hint("lr", "lr", ".3~g"), alt.Tooltip("others:N", title="with")
    line = ran.transform_filter("datum.item.joined").mark_line(strokeWidth=2)
    crosses = failed.mark_point(shape="cross", angle=45, size=110, filled=True)
    return alt.layer(
        line.encode(**_LINE, opacity=_opacity()),
        ran.mark_circle().encode(size=size, opacity=_opacity()),
        crosses.encode(opacity=_opacity(), tooltip=[_CELL, lr, others]),
        _targets(ran, [lr, _hint("loss", "loss", ".4r"), others]),
    ).properties(height=_HEIGHT)


def race() -> Any:
    axis = alt.Axis(values=[1 / 8, 1 / 4, 1 / 2, 1], format=".1~%")
    x = alt.X("share:Q", title="share of the budget", axis=axis).scale(
        type="log", padding=12, nice=False
    )
    base = _unpacked("points", "share", "steps", "loss", "gap")
    base = base.encode(x, _loss("gap", "loss minus the baseline's"), _COLOR)
    hints = [
        _hint("steps", "steps", ","),
        _hint("loss", "loss", ".4r"),
        _hint("gap", "gap", "+.3r"),
    ]
    return alt.layer(
        base.mark_line(strokeWidth=2).encode(**_LINE, opacity=_opacity()),
        base.mark_circle(size=40).encode(opacity=_opacity()),
        _targets(base, hints),
    ).properties(height=_HEIGHT)


def heat_map(field: str) -> Any:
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
    good = good.transform_calculate(shade="datum.shade || 0")  # which one cell alone lacks
    rest = base.transform_filter(f"!({rated})").transform_calculate(
        text=f"datum.ok ? datum.{field}_text : datum.status", reason="datum.reason || ''"
    )
    shades = alt.Scale(domain=[0, 1], range=["#0b4f82", "#deebf7"], interpolate="lab")
    ink = alt.condition("datum.shade < 0.42", alt.value("#ffffff"), alt.value("#111111"))
    hints = [_CELL, "status:N", "reason:N"]
    return alt.layer(
        good.mark_rect().encode(alt.Color("shade:Q", scale=shades, legend=None), tooltip=[_CELL]),
        good.mark_text().encode(text=f"{field}_text:N", color=ink, tooltip=[_CELL]),
        rest.mark_rect(color=GREY, opacity=0.12).encode(tooltip=hints),
        rest.mark_text(fontStyle="italic").encode(text="text:N", tooltip=hints),
    ).properties(width=alt.Step(84), height=alt.Step(24))
