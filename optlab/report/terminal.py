"""The report in a terminal."""

from rich.console import Console
from rich.text import Text

from optlab.analysis.comparison import Comparison
from optlab.analysis.entry import REFUSED, Row
from optlab.analysis.group import Group
from optlab.report import summary
from optlab.report.advice import print_verdict, report_advice
from optlab.report.columns import Column, columns_for, with_interval
from optlab.report.grid import print_grid, say
from optlab.report.text import visible

_STYLES = {"better": "green", "worse": "red", "unclear": "yellow", "baseline": "dim"}
_WIDE = 120
"""From this width on, an unclear figure shows its interval."""


def print_table(comparison: Comparison, console: Console, trials: bool = False) -> None:
    """Print each group's table, the cells that failed and why, its caveats and its verdict."""
    for index, group in enumerate(comparison.groups):
        if index:
            console.print()
        say(console, f"{comparison.name}: {group.title}", "bold")
        say(console, summary.subtitle(group), "dim")
        console.print()
        _print_rows(console, *summary.lines(comparison, group, trials), trials)
        _print_findings(console, group)
    for note in comparison.notes:
        say(console, note, "dim", lead="note: ")


def _print_rows(console: Console, labels: list[str], rows: list[Row], trials: bool) -> None:
    """Print the rows of ok cells. The others are listed below the table, with their reasons."""
    lines = [
        (a, row) for a, row in zip(labels, rows, strict=True) if trials or row["status"] == "ok"
    ]
    if not lines:
        return
    labels, rows = [label for label, _ in lines], [row for _, row in lines]
    shown = columns_for(rows)
    columns = [(column.title, [_cell(column, row, console) for row in rows]) for column in shown]
    if not columns or any(row["status"] != "ok" for row in rows):
        statuses = [Text(visible(row["status"]), _status_style(row["status"])) for row in rows]
        columns.insert(0, ("status", statuses))
    print_grid(console, labels, columns, together=5)


def _cell(column: Column, row: Row, console: Console) -> Text:
    call = row.get(column.verdict_key or "") or ""
    show_interval = call == "unclear" and console.width >= _WIDE
    text = with_interval(column, row) if show_interval else column.write(row)
    return Text(text, _STYLES.get(call, ""))


def _status_style(status: str) -> str:
    return "" if status == "ok" else "yellow" if status in REFUSED else "red"


def _print_findings(console: Console, group: Group) -> None:
    for labels, status, reason in summary.failures(group):
        say(console, f"{labels}: {reason}", _status_style(status), lead=f"{status}: ")
    for warning in group.warnings:
        say(console, warning, "yellow", lead="warning: ")
    advice = report_advice(group)
    for note in filter(None, [*advice.notes, *group.notes, summary.legend(group)]):
        say(console, note, "dim", lead="note: ")
    if len(group.ok) != 1 or advice.stop_step or advice.search:
        console.print()
        print_verdict(advice, console)
