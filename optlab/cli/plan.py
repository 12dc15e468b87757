"""`optlab plan`."""

import json
from enum import StrEnum, auto
from typing import Annotated

import typer

from optlab.cli.arguments import Device, SuiteAndOverrides, split_suite


class Format(StrEnum):
    TABLE = auto()
    JSON = auto()


def plan(
    words: SuiteAndOverrides = None,
    format: Annotated[Format, typer.Option(case_sensitive=False)] = Format.TABLE,
    device: Device = "auto",
) -> None:
    """List a suite's cells, and say why any of them cannot run. Nothing trains."""
    from rich.console import Console

    from optlab.launch.suite_run import open_suite
    from optlab.launch.workers import Workers
    from optlab.plan.cells import expand
    from optlab.plan.rows import plan_row
    from optlab.report.plan import print_plan

    with Workers() as workers:
        suite, host = open_suite(*split_suite(words), device, workers)
    rows = [plan_row(cell, host) for cell in expand(suite, host)]
    if format is Format.JSON:
        typer.echo(json.dumps(rows, indent=2))
    else:
        print_plan(suite, host, rows, Console())
