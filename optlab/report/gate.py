"""Showing the outcome of `optlab compare`."""

from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.text import Text

from optlab.analysis.gate import Gate, Match
from optlab.analysis.units import as_gap, counted, listing
from optlab.report.grid import print_grid, say
from optlab.report.text import visible

_TITLES = {"step_seconds": "time", "val_loss": "loss", "peak_bytes": "peak", "state_bytes": "state"}


def gate_as_data(gate: Gate) -> dict[str, Any]:
    cells = [
        {
            "label": match.label,
            "old_status": match.old.status,
            "new_status": match.new.status,
            "regressions": match.regressions,
            "checks": {key: asdict(c) | {"failed": c.failed} for key, c in match.checks.items()},
        }
        for match in gate.matches
    ]
    rest = {key: getattr(gate, key) for key in ("added", "removed", "changes", "notes")}
    return {"passed": gate.passed, "cells": cells, **rest}


def print_gate(gate: Gate, console: Console) -> None:
    for change in gate.changes:
        old, new = (change[side] or "absent" for side in ("old", "new"))
        say(console, f"{change['what']}: {old} -> {new}", "cyan", lead="changed: ")
    if gate.changes:
        console.print()
    columns = [("status", [_status(match) for match in gate.matches])]
    for key, title in _TITLES.items():
        if any(key in match.checks for match in gate.matches):
            columns.append((title, [_change(match, key) for match in gate.matches]))
    print_grid(console, [match.label for match in gate.matches], columns, len(columns))
    for side, labels in (("new", gate.added), ("old", gate.removed)):
        if labels:
            say(console, f"Only in the {side} results: {listing(labels, 20)}.", "dim", "note: ")
    for note in gate.notes:
        say(console, note, "dim", lead="note: ")
    failed = [match for match in gate.matches if match.regressions]
    for match in failed:
        say(console, f"{match.label}: {'; '.join(match.regressions)}", "red", lead="regression: ")
    cells = counted(len(gate.matches), "cell")
    if failed:
        say(console, f"Failed: {len(failed)} of {cells} regressed.", "bold red")
    else:
        say(console, f"Passed: {cells} compared.", "bold green")


def _status(match: Match) -> Text:
    old, new = match.old.status, match.new.status
    style = "red" if match.old.ok and not match.new.ok else ""
    return Text(visible(new if old == new else f"{old} -> {new}"), style)


def _change(match: Match, key: str) -> Text:
    check = match.checks.get(key)
    if check is None:
        return Text()
    change = as_gap(check.change, check.old) if key == "val_loss" else f"{check.change:+.1%}"
    return Text(f"! {change}", "red") if check.failed else Text(change)
