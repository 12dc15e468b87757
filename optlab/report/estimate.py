"""An estimate in the terminal."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from optlab.analysis.units import as_bytes, listing
from optlab.catalog.host import Host
from optlab.report.grid import print_grid, say
from optlab.schema.estimate import LARGEST_BATCH
from optlab.schema.trial import Cell

Row = dict[str, Any]
_PARTS = {
    "weights": "peak_weight_bytes",
    "gradients": "peak_grad_bytes",
    "state": "peak_state_bytes",
    "activations": "peak_activation_bytes",
    "temporaries": "peak_temporary_bytes",
}
_SIGNS = {"upper bound": "<", "extrapolated": "~"}


def print_estimate(
    title: str, cells: list[Cell], host: Host, rows: list[Row], console: Console
) -> None:
    device = host.device_name if host.device == "cuda" else "the CPU"
    room = f", with {as_bytes(host.memory_bytes)} to use" if host.memory_bytes else ""
    say(console, f"{title} on {device}{room}", "bold")
    say(console, _work(cells), "dim")
    console.print()
    labels = [row["label"] for row in rows]
    verdicts = [("needs", [_size(row, row["needed_bytes"]) for row in rows])]
    if host.memory_bytes:
        verdicts += [("fits", list(map(_fits, rows))), ("max batch", list(map(_largest, rows)))]
    peaks = [
        ("peak", [_size(row, _highest(row)) for row in rows]),
        ("in", [Text(row["peak_phase"] or "-") for row in rows]),
    ]
    parts = [(name, [_size(row, row[key], False) for row in rows]) for name, key in _PARTS.items()]
    columns = verdicts + peaks + parts
    width = sum(2 + max(len(name), *map(len, texts)) for name, texts in columns)
    if width + min(40, max(map(len, labels))) <= console.width:
        print_grid(console, labels, columns, len(columns))
    else:
        print_grid(console, labels, verdicts + peaks, len(verdicts + peaks))
        say(console, "At the peak", "bold")
        print_grid(console, labels, parts, len(parts))
    for (lead, text), named in _by_remark(rows).items():
        about = "" if len(named) == len(rows) else f"{listing(named)}: "
        say(console, about + text, "dim" if lead == "note" else "yellow", lead=f"{lead}: ")
    for note in _notes(host, rows):
        say(console, note, "dim", lead="note: ")


def _work(cells: list[Cell]) -> str:
    sizes = sorted({cell.train.batch_size for cell in cells})
    contexts = {cell.workload.options.get("context") for cell in cells}
    batches = f"Batches of {listing(map(str, sizes))}"
    if len(contexts) == 1 and isinstance(tokens := contexts.pop(), int):
        return f"{batches} x {tokens:,} tokens (train.batch_size, workload.context)"
    return f"{batches} (train.batch_size)"


def _highest(row: Row) -> int | None:
    return sum(row[key] for key in _PARTS.values()) if row["peak_phase"] else None


def _size(row: Row, size: int | None, signed: bool = True) -> Text:
    sign = _SIGNS.get(row["basis"], "") if signed else ""
    return Text("-" if size is None else sign + as_bytes(size))


def _fits(row: Row) -> Text:
    if row["fits"] is None:
        return Text("-")
    if row["fits"]:
        return Text("yes", "green")
    return Text("maybe", "yellow") if row["basis"] == "upper bound" else Text("no", "red")


def _largest(row: Row) -> Text:
    size = row["max_batch_size"]
    return Text("-" if size is None else f"{size:,}" + "+" * (size == LARGEST_BATCH))


def _by_remark(rows: list[Row]) -> dict[tuple[str, str], list[str]]:
    labels = defaultdict(list)
    for row in rows:
        remarks = [(row["status"], row["reason"]), ("no estimate", row["memory_reason"])]
        for lead, text in [*remarks, *(("note", note) for note in row["notes"])]:
            if text:
                labels[lead, text].append(row["label"])
    return labels


def _notes(host: Host, rows: list[Row]) -> Iterator[str]:
    if any(row["basis"] == "upper bound" for row in rows):
        yield "< is an upper bound: compiled code is traced as eager, which usually needs more."
    if host.device == "cuda":
        yield "Beyond its peak, a cell needs room for the allocator's slack and CUDA's context."
    if not host.memory_bytes:
        yield "For what fits and the largest batch, add --gpu NAME or --memory 24GB."
