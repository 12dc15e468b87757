"""An estimate in the terminal."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from optlab.analysis.units import as_bytes, as_count, listing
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
_LONGEST_LEGEND = 10


def print_estimate(
    title: str, cells: list[Cell], host: Host, rows: list[Row], console: Console
) -> None:
    device = host.device_name if host.device == "cuda" else "the CPU"
    room = f", with {as_bytes(host.memory_bytes)} to use" if host.memory_bytes else ""
    say(console, f"{title}{_model_size(rows)} on {device}{room}", "bold")
    say(console, _work(cells), "dim")
    console.print()
    labels = [row["label"] for row in rows]
    verdicts = [("needs", [_size(row, row["needed_bytes"]) for row in rows])]
    if host.memory_bytes:
        verdicts += [("fits", list(map(_fits, rows))), ("max batch", list(map(_largest, rows)))]
    verdicts += [("peak", [_size(row, _highest(row)) for row in rows])]
    parts = [("phase", [Text(row["peak_phase"] or "-") for row in rows])]
    parts += [(name, [_size(row, row[key], False) for row in rows]) for name, key in _PARTS.items()]
    columns = verdicts + parts
    width = sum(2 + max(len(name), *map(len, texts)) for name, texts in columns)
    if width + min(40, max(map(len, labels))) <= console.width:
        print_grid(console, labels, columns, len(columns))
    else:
        print_grid(console, labels, verdicts, len(verdicts))
        say(console, "When the peak falls, and what is in memory at that moment", "bold")
        print_grid(console, labels, parts, len(parts))
    _print_legend(cells, console)
    for (lead, text), named in _by_remark(rows).items():
        about = "" if len(named) == len(rows) else f"{listing(named)}: "
        say(console, about + text, "dim" if lead == "note" else "yellow", lead=f"{lead}: ")
    for note in _notes(host, rows):
        say(console, note, "dim", lead="note: ")


def _model_size(rows: list[Row]) -> str:
    """Of a single workload, without adapters if any cell has none."""
    counts = [row["parameters"] for row in rows if row["parameters"]]
    if not counts or len({row["workload"] for row in rows}) > 1:
        return ""
    return f" ({as_count(min(counts))} parameters)"


def _print_legend(cells: list[Cell], console: Console) -> None:
    """What the names in the labels mean, each as the override that chooses it."""
    meanings = {
        f"matrix.{axis}={choice.name}": choice.technique.summary
        for cell in cells
        for axis, choice in cell.choices.items()
        if not (choice.is_default or choice.target)
    }
    if 0 < len(meanings) <= _LONGEST_LEGEND:
        width = 2 + max(map(len, meanings))
        for override, summary in sorted(meanings.items()):
            say(console, summary, "dim", lead=override.ljust(width))
        console.print()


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


def _fails_in_foreach(row: Row) -> bool:
    in_update = row["optimizer"] == "adamw" and row["peak_phase"] == "update"
    large = in_update and row["peak_temporary_bytes"] > 0.9 * row["peak_grad_bytes"] > 0
    return large and row["fits"] is False


def _notes(host: Host, rows: list[Row]) -> Iterator[str]:
    if any(row["basis"] == "upper bound" for row in rows):
        yield "< is an upper bound: compiled code is traced as eager, which usually needs more."
    if host.device == "cuda":
        yield '"needs" is the peak, plus the allocator\'s slack and the CUDA context.'
        if any(map(_fails_in_foreach, rows)):
            yield (
                "adamw's update holds a temporary as large as the weights that it trains. "
                "matrix.optimizer=adamw-fused holds none."
            )
    if not host.memory_bytes:
        yield "For what fits and the largest batch, add --gpu NAME or --memory 24GB."
