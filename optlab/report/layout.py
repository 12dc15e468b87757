"""Choosing the columns that matter for a suite, and fitting them into a width."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rich.cells import cell_len

from optlab.analysis.entry import Row
from optlab.analysis.group import Group
from optlab.analysis.units import as_seconds
from optlab.report.columns import Column, columns_for, metric_columns, with_interval
from optlab.report.grid import GAP
from optlab.report.text import visible

_NARROWEST_LABEL = 20
_MOST_WRAPPED = 0.25
"""The share of labels that may wrap before calls are shortened to marks."""
_NOTABLY_MORE = 1.1
_MARKS = {
    **dict.fromkeys(("better", "worse", "faster", "slower"), "*"),
    "same": "=",
    "unclear": "?",
    "emulated": "~",
}
_MEANINGS = {"*": "clearly better or worse", "=": "the same", "?": "unclear", "~": "emulated"}
_LATENCIES = ("latency_p50_seconds", "latency_p99_seconds")
_OF_TECHNIQUES = (
    *("compile_cold_seconds", "compile_payoff_steps", "ranks", "scaling_efficiency"),
    *("skipped_steps", "lost_update_share", "fp8_matmul_share", "int8_matmul_share"),
)
_OF_ACCELERATORS = ("tflops_per_second", "matmul_peak_share", "enqueue_seconds")


@dataclass(frozen=True)
class Filled:
    """A column with the text of each row."""

    column: Column
    cells: list[str]

    @property
    def title(self) -> str:
        return visible(self.column.title)

    @property
    def width(self) -> int:
        return max(map(cell_len, [self.title, *self.cells]))


@dataclass(frozen=True)
class Layout:
    label_width: int
    """Longer labels wrap."""
    columns: list[Filled]
    left_out: list[str]
    """The titles of columns that matter, and did not fit."""
    legend: str
    """What the marks mean, where calls were shortened to marks."""


def fit(group: Group, labels: Sequence[str], rows: Sequence[Row], width: int) -> Layout:
    """One table of these rows within `width` characters. No figure is ever cut.

    To make room for the main columns, calls become marks and then labels wrap. Other columns,
    and last of all intervals, take the room that is left.
    """
    metrics = metric_columns(group, rows)
    known = {each.key: each for each in (*columns_for(rows), *metrics)}
    main, others = (
        [_filled(known[key], rows) for key in keys if key in known]
        for keys in _by_importance(group, rows, [each.key for each in metrics])
    )
    main = [each for each in main if set(each.cells) - {"", "baseline"}]
    if not any(each.column.key == "speedup" for each in main):  # the time stands in for the ratio
        main += [each for each in others if each.column.key == "step_seconds"]
        others = [each for each in others if each not in main]
    sizes = [cell_len(visible(label)) for label in labels]
    longest = max(len("cell"), *sizes)
    wrapped = sum(size > width - _span(main) for size in sizes)
    marked = wrapped > _MOST_WRAPPED * len(sizes)
    main = [_with_marks(each) for each in main] if marked else main

    shown = _those_that_fit(main, width - min(longest, _NARROWEST_LABEL, width // 3))
    shown += _those_that_fit(others, width - longest - _span(shown))
    left_out = [each.title for each in (*main, *others) if each not in shown]
    for index, each in enumerate([] if marked or left_out else shown):
        cells = [_in_full(each.column, row) for row in rows]
        longer = [*shown[:index], replace(each, cells=cells), *shown[index + 1 :]]
        shown = longer if longest + _span(longer) <= width else shown

    quality = ["val_loss", "loss_gap", "best_val_loss", *(each.key for each in metrics)]
    order = [*quality, "seconds_to_target", "steps", *known]
    shown.sort(key=lambda each: order.index(each.column.key))
    used = {cell[-1:] for each in shown if each.column.verdict_key for cell in each.cells}
    marks = ", ".join(f"{mark} {meaning}" for mark, meaning in _MEANINGS.items() if mark in used)
    legend = marks and f"Against the baseline: {marks}."
    return Layout(min(longest, width - _span(shown)), shown, left_out, legend)


def _by_importance(
    group: Group, rows: Sequence[Row], metrics: list[str]
) -> tuple[list[str], list[str]]:
    """The row keys that answer this suite's question, and those that add to the answer."""

    def differ(*keys: str) -> bool:
        return any(len({row.get(key) for row in rows}) > 1 for key in keys)

    by_time = len(group.ok) > 1 and not group.equal_seconds
    tuned = any(row["tuned"] for row in rows)
    needs_more = any(
        (row["needed_bytes"] or 0) > _NOTABLY_MORE * (row["peak_bytes"] or 0) for row in rows
    )
    main = [
        *("val_loss", "loss_gap"),
        *["seconds_to_target"] * bool(by_time or group.given_target_loss),
        *("steps", *metrics[:1], "peak_bytes"),
        *["lr"] * tuned,
        "speedup",
        *(*_LATENCIES, "output_error", "bytes_per_parameter"),
    ]
    others = [
        *(*metrics[1:], "step_seconds", "best_val_loss"),
        *["needed_bytes"] * needs_more,
        *_OF_TECHNIQUES,
        *["state_bytes"] * (differ("state_bytes") or len(rows) == 1),
        *["lr"] * (not tuned and differ("lr")),
        *["samples_per_second"] * (differ("batch_size", "accumulation", "ranks") or len(rows) == 1),
        "bandwidth_share",
        *(_OF_ACCELERATORS if rows[0]["device"] != "cpu" else ()),
    ]
    return main, others


def _filled(column: Column, rows: Sequence[Row]) -> Filled:
    def briefly(row: Row) -> str:
        if column.key == "seconds_to_target" and row[column.key] is not None:
            return as_seconds(row[column.key])
        return column.write(row)

    return Filled(column, list(map(briefly, rows)))


def _in_full(column: Column, row: Row) -> str:
    unclear = row.get(column.verdict_key or "") == "unclear"
    return with_interval(column, row) if unclear else column.write(row)


def _with_marks(filled: Filled) -> Filled:
    def marked(cell: str) -> str:
        figure, _, call = cell.rpartition(" ")
        return figure + _MARKS[call] if call in _MARKS else cell.replace("baseline", "base")

    return replace(filled, cells=list(map(marked, filled.cells)))


def _span(columns: Sequence[Filled]) -> int:
    return sum(GAP + each.width for each in columns)


def _those_that_fit(columns: Sequence[Filled], room: int) -> list[Filled]:
    kept: list[Filled] = []
    for each in columns:
        if _span([*kept, each]) <= room:
            kept.append(each)
    return kept
