"""Showing a recommendation."""

from collections import defaultdict
from typing import Any

from rich.console import Console
from rich.text import Text

from optlab.analysis.recommend import Recommendation
from optlab.analysis.snippet import snippet
from optlab.analysis.units import listing
from optlab.report import summary
from optlab.report.columns import columns_for
from optlab.report.grid import print_grid, say

_KEYS = ("val_loss", "step_seconds", "peak_bytes", "lr")


def code_for(advice: Recommendation) -> str | None:
    return snippet(advice.winner.cell) if advice.winner and advice.winner.cell else None


def advice_as_data(advice: Recommendation) -> dict[str, Any]:
    return {
        "winner": advice.winner and advice.row(advice.winner),
        "ties": [advice.row(entry) for entry in advice.ties],
        "lost": [advice.row(entry) | {"why": why} for entry, why in advice.lost.items()],
        "title": advice.group.title,
        "verdict": advice.verdict,
        "objective": advice.objective,
        "memory_bytes": advice.memory_bytes,
        "target_loss": advice.target_loss,
        "warnings": advice.group.warnings,
        "notes": advice.notes + advice.group.notes,
        "snippet": code_for(advice),
    }


def losers(advice: Recommendation) -> list[tuple[str, str]]:
    """Labels and why they lost. Cells that lost for one reason share a line."""
    labels = defaultdict(list)
    for entry, why in advice.lost.items():
        labels[why].append(entry.label)
    return [(listing(names, len(names)), why) for why, names in labels.items()]


def print_advice(advice: Recommendation, console: Console) -> None:
    group = advice.group
    say(console, f"{group.title}: {summary.subtitle(group)}", "dim")
    say(console, " ".join(filter(None, [advice.verdict, advice.tie_sentence])), "bold")
    console.print()
    if advice.winner:
        best = [advice.winner, *advice.ties]
        rows = [advice.row(entry) for entry in best]
        keys = _KEYS if advice.target_loss is None else (*_KEYS, "seconds_to_target")
        shown = [column for column in columns_for(rows) if column.key in keys]
        columns = [(column.title, [Text(column.write(row)) for row in rows]) for column in shown]
        print_grid(console, [entry.label for entry in best], columns, len(columns))
    if advice.lost:
        say(console, "Why the others lost" if advice.winner else "Why not", "bold")
        for labels, why in losers(advice):
            say(console, f"{labels}: {why}", lead="- ")
        console.print()
    for warning in group.warnings:
        say(console, warning, "yellow", lead="warning: ")
    for note in advice.notes + group.notes:
        say(console, note, "dim", lead="note: ")
    if code := code_for(advice):
        console.print()
        # Unwrapped and unpadded, so that it can be copied.
        console.print(Text(code.rstrip()), soft_wrap=True)
