"""What stands above and below a table, in the terminal, Markdown and LaTeX."""

from collections import defaultdict
from collections.abc import Iterator

from optlab.analysis.group import Group
from optlab.analysis.naming import name_cells
from optlab.report import summary
from optlab.report.layout import Layout


def heading(group: Group) -> str:
    return f"{summary.suite_name(group)}: {group.title}"


def legend(group: Group, layout: Layout) -> str:
    """How to read a table's marks and calls, and its target if it has a column for one."""
    has_target = any(each.column.key == "seconds_to_target" for each in layout.columns)
    return f"{layout.legend} {summary.legend(group, has_target)}".strip()


def failures(group: Group) -> Iterator[tuple[str, str]]:
    """The status of cells that are not ok, and a line with their names and their one cause."""
    alike = defaultdict(list)
    for entry in group.entries:
        if not entry.ok:
            alike[entry.status, entry.reason or "no reason was recorded"].append(entry)
    for (status, reason), cells in alike.items():
        names = name_cells(cells, [*group.entries, *group.not_run], most=len(cells))
        names_itself = reason.startswith((f"{names} ", f"{names}: "))
        yield status, reason if names_itself else f"{names}: {reason}"
