"""Showing a recommendation."""

from collections import defaultdict
from typing import Any

from rich.console import Console
from rich.text import Text

from optlab.analysis.entry import Entry
from optlab.analysis.fitting import figures_used
from optlab.analysis.group import Group
from optlab.analysis.recommend import Recommendation, recommend
from optlab.analysis.rows import figure_key
from optlab.analysis.snippet import Snippet, write_snippet
from optlab.analysis.units import listing
from optlab.plan.rows import cell_keys
from optlab.report import summary
from optlab.report.columns import columns_for, metric_column
from optlab.report.grid import print_grid, say
from optlab.report.text import visible
from optlab.schema.search import FINAL_SUITE, Interval, SearchRecord

_KEYS = ("val_loss", "step_seconds", "peak_bytes", "lr")
NO_ADVICE: dict[str, Any] = {"winner": None, "ties": [], "decided": False, "open": [], "next": None}


def snippet_for(advice: Recommendation, framework: str = "torch") -> Snippet | None:
    winner = advice.winner
    if not (winner and winner.cell):
        return None
    blocks = next((sample.checkpointed for sample in winner.samples if sample.checkpointed), ())
    needs = next((sample.step_needs for sample in winner.samples if sample.step_needs), ())
    return write_snippet(winner.cell, blocks, advice.stop_step, needs, framework)


def code_for(advice: Recommendation, framework: str = "torch") -> str | None:
    written = snippet_for(advice, framework)
    return written.code if written else None


def advice_as_data(advice: Recommendation, framework: str = "torch") -> dict[str, Any]:
    written = snippet_for(advice, framework)
    return {
        "winner": advice.winner and advice.row(advice.winner),
        "ties": [advice.row(entry) for entry in advice.ties],
        "decided": advice.decided,
        "open": [advice.row(entry) | {"why": why} for entry, why in advice.open.items()],
        "next": advice.next,
        "lost": [advice.row(entry) | {"why": why} for entry, why in advice.lost.items()],
        "title": advice.group.title,
        "verdict": advice.verdict,
        "objective": advice.objective,
        "memory_bytes": advice.memory_bytes,
        "memory_figure": _memory_figure(advice),
        "stop_step": advice.stop_step,
        "target_loss": advice.target_loss,
        "warnings": advice.group.warnings,
        "notes": advice.notes + advice.group.notes,
        "snippet": written and written.code,
        "not_included": written.not_included if written else [],
    } | (search_as_data(advice.search, advice) if advice.search else {})


def search_as_data(search: SearchRecord, advice: Recommendation | None) -> dict[str, Any]:
    keeps_baseline = advice is not None and advice.winner is advice.group.baseline
    speedup = Interval(value=1.0) if keeps_baseline else search.speedup
    return {
        "speedup": speedup and speedup.value,
        "speedup_low": speedup and speedup.low,
        "speedup_high": speedup and speedup.high,
        "dropped": [cell_keys(each.cell) | {"why": each.why} for each in search.dropped],
        "trials": search.trials,
        "steps_trained": search.steps_trained,
        "suite": advice and _final_suite(advice),
    }


def _final_suite(advice: Recommendation) -> str | None:
    return f"{advice.winner.source}/{FINAL_SUITE}" if advice.search and advice.winner else None


def dropped_labels(search: SearchRecord) -> dict[str, str]:
    return {each.cell.label: each.why for each in search.dropped}


def _memory_figure(advice: Recommendation) -> str | None:
    return figures_used(entry.row for entry in advice.group.ok) if advice.memory_bytes else None


def report_advice(group: Group) -> Recommendation:
    """The recommendation that heads a group's report."""
    return recommend(group, target_loss=group.given_target_loss)


def role(advice: Recommendation, entry: Entry) -> str | None:
    """One word for a cell that has not lost."""
    if entry is advice.winner:
        return "winner" if advice.decided else "leader"
    standing = advice.standings[entry]
    return "open" if standing.remedy else "close" if standing.close else None


def contenders_sentence(advice: Recommendation) -> str:
    as_good = [entry for entry in advice.ties if not advice.standings[entry].remedy]
    openings = {"Could still win": list(advice.open), "No better, but not clearly worse": as_good}
    named = {start: listing(entry.label for entry in cells) for start, cells in openings.items()}
    return " ".join(f"{start}: {labels}." for start, labels in named.items() if labels)


def print_verdict(advice: Recommendation, console: Console) -> None:
    say(console, f"{advice.verdict} {contenders_sentence(advice)}".strip(), "bold")
    if advice.next:
        say(console, f"{advice.next_heading}, run:")
        # Unwrapped, so that it can be copied.
        console.print(Text(f"  {visible(advice.next)}"), soft_wrap=True)


def print_reasons(console: Console, title: str, reasons: dict[str, str]) -> None:
    """Cells with the same reason share a line."""
    labels = defaultdict(list)
    for label, why in reasons.items():
        labels[why].append(label)
    if labels:
        say(console, title, "bold")
        for why, names in labels.items():
            say(console, f"{listing(names, len(names))}: {why}", lead="- ")
        console.print()


def print_advice(advice: Recommendation, console: Console, framework: str = "torch") -> None:
    group = advice.group
    say(console, f"{group.title}: {summary.subtitle(group)}", "dim")
    print_verdict(advice, console)
    console.print()
    if advice.winner:
        rows = [advice.row(entry) for entry in advice.contenders]
        keys = _KEYS if advice.target is None else (*_KEYS, "seconds_to_target")
        shown = [column for column in columns_for(rows) if column.key in keys]
        if advice.metric:
            shown.insert(0, metric_column(figure_key(advice.metric.name)))
        columns = [(visible(c.title), [Text(c.write(row)) for row in rows]) for c in shown]
        print_grid(console, [entry.label for entry in advice.contenders], columns, len(columns))
    print_reasons(console, "Still open", {entry.label: why for entry, why in advice.open.items()})
    lost = {entry.label: why for entry, why in advice.lost.items()}
    lost |= dropped_labels(advice.search) if advice.search else {}
    print_reasons(console, "Why the others lost" if advice.winner else "Why not", lost)
    if suite := _final_suite(advice):
        say(console, f"{suite} repeats the final comparison.", "dim", lead="note: ")
    for warning in group.warnings:
        say(console, warning, "yellow", lead="warning: ")
    target = summary.describe_target(advice.target)
    for note in filter(None, [target, _memory_figure(advice), *advice.notes, *group.notes]):
        say(console, note, "dim", lead="note: ")
    if code := code_for(advice, framework):
        console.print()
        # Unwrapped and unpadded, so that it can be copied.
        console.print(Text(code.rstrip()), soft_wrap=True)
