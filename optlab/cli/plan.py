"""`optlab plan`."""

import json
import re
import shlex
from functools import partial
from typing import Annotated

import typer

from optlab.cli.arguments import DeviceOption, Format, SuiteAndOverrides, split_suite
from optlab.errors import InputError


def plan(
    words: SuiteAndOverrides = None,
    format: Annotated[Format, typer.Option(case_sensitive=False)] = Format.TABLE,
    device: DeviceOption = "auto",
    memory: Annotated[bool, typer.Option(help="Predict weight, gradient and state bytes.")] = True,
) -> None:
    """List a suite's cells, the memory they need, and why any cannot run. Nothing trains."""
    _refuse_size(words or [])
    from optlab.config.suite import load_suite
    from optlab.launch.workers import Workers

    with Workers(trials=False) as workers:
        suite = load_suite(*split_suite(words), workers.backends)
        workers.start()
        from rich.console import Console

        from optlab.catalog.host import Host
        from optlab.launch.shapes import take_shapes
        from optlab.plan.cells import expand
        from optlab.plan.rows import plan_rows
        from optlab.plan.tuning import studies_of
        from optlab.report.plan import print_plan

        cells = expand(suite, Host(device))  # while the worker starts: a plan shows no cell's id
        host = workers.host(device)
        rows = plan_rows(cells, host, partial(take_shapes, workers) if memory else None)
    if format is Format.JSON:
        typer.echo(json.dumps(rows, indent=2))
    else:
        tune = suite.tune
        tuning_trials = tune.trials * len(studies_of(cells, tune, suite.seeds, host)) if tune else 0
        print_plan(suite, host, rows, Console(), tuning_trials)


def _refuse_size(words: list[str]) -> None:
    """Here --memory is a switch, so a size after it arrives as an argument."""
    if sizes := [word for word in words if re.fullmatch(r"(?i)[\d.]+ ?[kmgt]i?b?", word)]:
        suite, overrides = split_suite([word for word in words if word not in sizes])
        command = shlex.join(["optlab", "estimate", suite, *overrides, "--memory", sizes[0]])
        raise InputError(f"plan's --memory takes no size. To see what fits, run: {command}")
