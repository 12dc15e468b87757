"""Tables for the terminal that fit its width without cutting a figure."""

from collections.abc import Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from optlab.report.text import visible

_GAP = 2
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
    columns: Sequence[tuple[str, Sequence[Text]]],
    together: int = 0,
) -> None:
    """Print titled columns beside their labels. Those that do not fit go to a further table.

    Labels wrap to make room for the first `together` columns.
    """
    labels = [visible(label) for label in labels]
    widths = [max(cell_len(title), *(c.cell_len for c in cells)) for title, cells in columns]
    longest = max(4, *map(cell_len, labels))
    room = console.width - sum(width + _GAP for width in widths[:together])
    label_width = min(longest, max(room, console.width // 4, _NARROWEST_LABEL))
    pages: list[list[int]] = [[]]
    used = label_width
    for index, width in enumerate(widths):
        if pages[-1] and used + _GAP + width > console.width:
            pages.append([])
            used = label_width
        pages[-1].append(index)
        used += _GAP + width
    for page in pages:
        needed = sum(widths[index] + _GAP for index in page)
        own_width = max(label_width, min(longest, console.width - needed))
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
        table.width = own_width + needed
        table.add_column("cell", width=own_width, overflow="fold")
        for index in page:
            table.add_column(Text(columns[index][0]), justify="right", width=widths[index])
        for row, label in enumerate(labels):
            cells = [columns[index][1][row] for index in page]
            if page is pages[0] or any(cells):
                table.add_row(Text(label), *cells)
        console.print(table, crop=False, width=max(console.width, table.width))
        console.print()


def warn(message: str) -> None:
    """Print a warning to standard error, on one line, so that a path in it stays whole."""
    Console(stderr=True).print(Text(f"warning: {visible(message)}"), soft_wrap=True)
