"""The report in a terminal."""

from rich.console import Console
from rich.text import Text

from optlab.analysis.comparison import Comparison
from optlab.analysis.entry import REFUSED, Row
from optlab.analysis.group import Group
from optlab.analysis.recommend import Recommendation
from optlab.report import findings, summary
from optlab.report.advice import print_verdict, report_advice
from optlab.report.grid import GAP, print_columns, say
from optlab.report.layout import Filled, fit
from optlab.report.text import visible

_STYLES = {"better": "green", "worse": "red", "unclear": "yellow", "baseline": "dim"}


def print_table(comparison: Comparison, console: Console, trials: bool = False) -> None:
    """Print each group's table, failures and caveats, and last of all the verdicts."""
    answers = [report_advice(group) for group in comparison.groups]
    for index, advice in enumerate(answers):
        group = advice.group
        if index:
            console.print()
        say(console, findings.heading(group), "bold")
        say(console, summary.subtitle(group), "dim")
        console.print()
        notes = _print_rows(console, advice, *summary.lines(comparison, group, trials), trials)
        _print_findings(console, group, [*advice.notes, *group.notes, *notes])
    for note in comparison.notes:
        say(console, note, "dim", lead="note: ")
    _print_verdicts(console, answers)


def _print_rows(
    console: Console, advice: Recommendation, labels: list[str], rows: list[Row], trials: bool
) -> list[str]:
    """Print the rows of ok cells, or every trial, and return the notes on how to read them."""
    lines = [
        (a, row) for a, row in zip(labels, rows, strict=True) if trials or row["status"] == "ok"
    ]
    if not lines:
        return []
    labels, rows = [label for label, _ in lines], [row for _, row in lines]
    statuses = [Text(visible(row["status"]), _status_style(row["status"])) for row in rows]
    any_failed = any(row["status"] != "ok" for row in rows)
    reserved = GAP + max(len("status"), *(each.cell_len for each in statuses))
    layout = fit(advice.group, labels, rows, console.width - reserved * any_failed)
    columns = [(each.title, _styled(each, rows)) for each in layout.columns]
    if any_failed or not columns:
        columns.insert(0, ("status", statuses))
    winner = advice.winner.row["label"] if advice.winner and len(advice.group.ok) > 1 else None
    names = [Text(visible(label), "bold" * (row["label"] == winner)) for label, row in lines]
    print_columns(console, names, layout.label_width, columns)
    no_room = f"No room for {', '.join(layout.left_out)}. --format markdown has every column."
    return [findings.legend(advice.group, layout), no_room * bool(layout.left_out)]


def _styled(filled: Filled, rows: list[Row]) -> list[Text]:
    calls = (row.get(filled.column.verdict_key or "") or "" for row in rows)
    return [Text(a, _STYLES.get(call, "")) for a, call in zip(filled.cells, calls, strict=True)]


def _status_style(status: str) -> str:
    return "" if status == "ok" else "yellow" if status in REFUSED else "red"


def _print_findings(console: Console, group: Group, notes: list[str]) -> None:
    for status, line in findings.failures(group):
        say(console, line, _status_style(status), lead=f"{status}: ")
    for warning in group.warnings:
        say(console, warning, "yellow", lead="warning: ")
    for note in filter(None, notes):
        say(console, note, "dim", lead="note: ")


def _print_verdicts(console: Console, answers: list[Recommendation]) -> None:
    # A single cell has nothing to win against.
    worth_saying = [x for x in answers if len(x.group.ok) != 1 or x.stop_step or x.search]
    if worth_saying:
        console.print()
        console.rule("Verdict" + "s" * (len(worth_saying) > 1), align="left", style="dim")
    for advice in worth_saying:
        console.print()
        if len(answers) > 1:
            say(console, f"{advice.group.title}:", "dim")
        print_verdict(advice, console)
