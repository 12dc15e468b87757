"""Tables for the terminal that fit its width without cutting a figure."""

from collections.abc import Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from optlab.report.text import visible

Titled = tuple[str, Sequence[Text]]
"""A column: its title and its cells."""
GAP = 2
_NARROWEST_LABEL = 12


def say(console: Console, text: str, style: str = "", lead: str = "") -> None:
    """Print untrusted text without markup. `lead` is a prefix with a hanging indent."""
    if not lead:
        console.print(Text(visible(text), style=style))
        return
    lines = Text(visible(text)).wrap(console, max(console.width - len(lead), 10))
    for index, line in enumerate(lines):
        start = Text(lead if index == 0 else " " * len(lead), style=style)
        console.print(Text.assemble(start, line.plain.rstrip()))


def print_grid(
    console: Console,
    labels: Sequence[str],
    columns: Sequence[Titled],
    together: int = 0,
) -> None:
    """Print titled columns beside their labels. Those that do not fit go to a further table.

    Labels wrap to make room for the first `together` columns.
    """
    labels = [visible(label) for label in labels]
    widths = list(map(_width, columns))
    longest = max(4, *map(cell_len, labels))
    room = console.width - sum(width + GAP for width in widths[:together])
    label_width = min(longest, max(room, console.width // 4, _NARROWEST_LABEL))
    pages: list[list[int]] = [[]]
    used = label_width
    for index, width in enumerate(widths):
        if pages[-1] and used + GAP + width > console.width:
            pages.append([])
            used = label_width
        pages[-1].append(index)
        used += GAP + width
    for page in pages:
        needed = sum(widths[index] + GAP for index in page)
        own_width = max(label_width, min(longest, console.width - needed))
        chosen = [columns[index] for index in page]
        rows = [
            row
            for row in range(len(labels))
            if page is pages[0] or any(cells[row] for _, cells in chosen)
        ]
        chosen = [(title, [cells[row] for row in rows]) for title, cells in chosen]
        print_columns(console, [Text(labels[row]) for row in rows], own_width, chosen)


def print_columns(
    console: Console, labels: Sequence[Text], label_width: int, columns: Sequence[Titled]
) -> None:
    """Print one table, in which labels wrap at `label_width`."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    table.width = label_width + sum(_width(column) + GAP for column in columns)
    table.add_column("cell", width=label_width, overflow="fold")
    for column in columns:
        table.add_column(Text(column[0]), justify="right", width=_width(column))
    for row, label in enumerate(labels):
        table.add_row(_hanging(console, label, label_width), *(cells[row] for _, cells in columns))
    console.print(table, crop=False, width=max(console.width, table.width))
    console.print()


def _hanging(console: Console, label: Text, width: int) -> Text:
    """A wrapped label's further lines are indented, so that they do not read as rows."""
    if label.cell_len <= width:
        return label
    lines = label.wrap(console, max(width - GAP, 2), overflow="fold")
    return Text("\n  ".join(line.plain.rstrip() for line in lines), label.style)


def _width(column: Titled) -> int:
    title, cells = column
    return max([cell_len(title), *(cell.cell_len for cell in cells)])


def warn(message: str) -> None:
    """Print a warning to standard error, on one line, so that a path in it stays whole."""
    Console(stderr=True).print(Text(f"warning: {visible(message)}"), soft_wrap=True)
