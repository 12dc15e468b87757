"""A plan in the terminal."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

from rich.cells import cell_len
from rich.console import Console

from optlab.analysis.settings import budget_of
from optlab.analysis.units import as_bytes, as_count, counted, listing
from optlab.catalog.host import Host
from optlab.config.suite import Suite
from optlab.report.grid import say
from optlab.report.text import visible

Row = dict[str, Any]
_PARTS = {"weights": "weight_bytes", "gradients": "grad_bytes", "state": "state_bytes"}
_GAP = "  "


def print_plan(
    suite: Suite, host: Host, rows: list[Row], console: Console, tuning_trials: int = 0
) -> None:
    statuses = Counter(row["status"] for row in rows)
    say(console, f"{suite.name}: {counted(len(rows), 'cell')} on {host.hardware}", "bold")
    trials = counted(statuses["runnable"] * len(suite.seeds), "trial")
    budget = budget_of(suite.train, suite.settings)
    work = f"{trials} of {budget}" if budget else trials
    if tuning_trials:
        work += f", after {tuning_trials:,} for tuning"
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    say(console, f"{counts}; {work}", "dim")
    # Plain lines, since rich takes seconds to lay out a table of thousands.
    console.file.write("\n".join(["", *_table(rows, console.width), "", ""]))
    for (status, reason), labels in _by_reason(rows).items():
        say(console, f"{listing(labels)}: {reason}", "yellow", lead=f"{status}: ")
    for note in _notes(rows, host):
        say(console, note, "dim", lead="note: ")


def _total(row: Row) -> int | None:
    if row["weight_bytes"] is None or row["memory_reason"]:
        return None
    return sum(row[key] or 0 for key in _PARTS.values())


def _table(rows: list[Row], width: int) -> Iterator[str]:
    size = cache(as_bytes)
    figures = {"params": ([row["parameters"] for row in rows], cache(as_count))}
    figures |= {title: ([row[key] for row in rows], size) for title, key in _PARTS.items()}
    figures["total"] = ([_total(row) for row in rows], size)
    columns = [["status", *(row["status"] for row in rows)]]
    columns += [
        [title, *("-" if value is None else write(value) for value in values)]
        for title, (values, write) in figures.items()
        if any(value is not None for value in values)
    ]
    widths = [max(map(len, column)) for column in columns]
    labels = ["cell", *(visible(row["label"]) for row in rows)]
    room = width - sum(widths) - len(_GAP) * len(widths)
    label_width = max(4, min(max(map(cell_len, labels)), room))
    for label, status, *values in zip(labels, *columns, strict=True):
        if cell_len(label) > label_width:  # on a line of its own, so that no word is cut
            yield label
            label = ""
        start = [label + " " * (label_width - cell_len(label)), status.ljust(widths[0])]
        yield _GAP.join([*start, *map(str.rjust, values, widths[1:])]).rstrip()


def _by_reason(rows: list[Row]) -> dict[tuple[str, str], list[str]]:
    labels = defaultdict(list)
    for row in rows:
        if row["reason"]:
            labels[row["status"], row["reason"]].append(row["label"])
        if row["memory_reason"]:
            labels["not predicted", row["memory_reason"]].append(row["label"])
    return labels


def _notes(rows: list[Row], host: Host) -> Iterator[str]:
    if any(row["weight_bytes"] is not None for row in rows):
        yield (
            "Bytes are predicted from shapes, for one device. Activations and temporary buffers "
            "come on top; `optlab estimate` predicts the whole peak."
        )
    if limit := host.memory_bytes:
        runnable = (row for row in rows if row["status"] == "runnable")
        if over := [row["label"] for row in runnable if (_total(row) or 0) > limit]:
            yield f"More than this device's {as_bytes(limit)} before activations: {listing(over)}."
