"""`optlab compare`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from optlab.cli.arguments import Format
from optlab.errors import InputError


def compare(
    old: Annotated[Path, typer.Argument(help="A results folder or pytest-benchmark JSON file.")],
    new: Annotated[Path, typer.Argument(help="The results to check against it.")],
    max_slowdown: Annotated[str, typer.Option(metavar="SHARE", help="In time per sample.")] = "5%",
    max_memory_growth: Annotated[
        str, typer.Option(metavar="SHARE", help="In peak memory or optimizer state.")
    ] = "2%",
    max_loss_increase: Annotated[
        str, typer.Option(metavar="LOSS", help="In the final validation loss: 0.5% or 0.01.")
    ] = "0.5%",
    format: Annotated[Format, typer.Option(case_sensitive=False)] = Format.TABLE,
) -> None:
    """Exit 1 if a cell regressed beyond both its threshold and the noise, or stopped being ok."""
    from rich.console import Console

    from optlab.analysis import gate
    from optlab.analysis.comparison import read_comparison
    from optlab.analysis.units import read_difference, read_share
    from optlab.report.gate import gate_as_data, print_gate
    from optlab.report.grid import warn

    limits = gate.Limits(
        slowdown=read_share(max_slowdown, "--max-slowdown"),
        memory_growth=read_share(max_memory_growth, "--max-memory-growth"),
        loss_increase=read_difference(max_loss_increase, "--max-loss-increase"),
    )
    outcome = gate.compare(read_comparison([old], warn), read_comparison([new], warn), limits)
    if not any(match.old.ok for match in outcome.matches):
        raise InputError(
            f"{new}: shares no cell that was ok with {old}, so there is nothing to compare. "
            "Cells match by workload and the labels of their axes."
        )
    if format is Format.JSON:
        typer.echo(json.dumps(gate_as_data(outcome), indent=2))
    else:
        print_gate(outcome, Console())
    if not outcome.passed:
        raise typer.Exit(1)
