"""`optlab recommend`."""

import json
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import typer

from optlab.errors import InputError, suggest


class AdviceFormat(StrEnum):
    TABLE = auto()
    JSON = auto()
    PYTHON = auto()


class Framework(StrEnum):
    TORCH = auto()
    TRAINER = auto()
    LIGHTNING = auto()


def recommend(
    paths: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Result folders.")],
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The budget for one device, such as 24GB.")
    ] = None,
    target_loss: Annotated[
        str | None,
        typer.Option(metavar="L", help="By default the baseline's final loss."),
    ] = None,
    objective: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="time (to the target loss), loss, throughput, memory, or a metric such as "
            "accuracy. max:NAME or min:NAME gives a metric's direction.",
        ),
    ] = "time",
    workload: Annotated[
        str | None, typer.Option(metavar="LABEL", help="One of several workloads.")
    ] = None,
    framework: Annotated[
        Framework,
        typer.Option(
            "--for",
            case_sensitive=False,
            help="Write the code for your own loop, for transformers.Trainer or for Lightning.",
        ),
    ] = Framework.TORCH,
    format: Annotated[
        AdviceFormat,
        typer.Option(case_sensitive=False, help="`python` prints only the winner's code."),
    ] = AdviceFormat.TABLE,
) -> None:
    """Name the best cell within a memory budget, whether that is decided, and its code."""
    from rich.console import Console

    from optlab.analysis import recommend as ranking
    from optlab.analysis.comparison import read_comparison
    from optlab.analysis.objectives import OBJECTIVES, metric_name, metrics_of
    from optlab.analysis.units import read_amount, read_bytes
    from optlab.report.advice import NO_ADVICE, advice_as_data, print_advice, snippet_for
    from optlab.report.grid import warn

    budget = None if memory is None else read_bytes(memory, "--memory")
    target = None if target_loss is None else read_amount(target_loss, "--target-loss", None)
    comparison = read_comparison(paths, warn)
    for note in comparison.notes:
        warn(note)
    groups = comparison.groups
    if workload is not None:
        known = dict.fromkeys(group.baseline.names["workload"] or "" for group in groups)
        if workload not in known:
            cells = filter(None, (group.baseline.cell for group in groups))
            forms = (cell.workload.label for cell in cells if workload in cell.workload.labels)
            workload = next(forms, workload)
        if workload not in known:
            raise InputError(f"--workload: no results for '{workload}'. {suggest(workload, known)}")
        groups = [group for group in groups if group.baseline.names["workload"] == workload]
    groups = [group for group in groups if group.ok] or groups
    if objective.lower() in OBJECTIVES:
        objective = objective.lower()
    else:
        groups = [
            group for group in groups if metric_name(objective) in metrics_of(group)
        ] or groups
    answers = [ranking.recommend(group, objective, budget, target) for group in groups]

    if format is AdviceFormat.JSON:
        first, *others = [advice_as_data(each, framework) for each in answers] or [NO_ADVICE]
        typer.echo(json.dumps(first | {"other_groups": others}, indent=2))
    elif format is AdviceFormat.PYTHON:
        if len(answers) > 1:
            warn(f"This is for {answers[0].group.title}. Choose another with --workload.")
        answers = answers[:1]
        if answers and (written := snippet_for(answers[0], framework)):
            typer.echo(written.code.encode(), nl=False)
            if written.refusal:
                warn(written.refusal)
                raise typer.Exit(1)
            for missing in written.not_included:
                warn(f"Not included: {missing}")
            if not answers[0].decided:
                warn(answers[0].verdict)
        elif answers:
            warn(f"There is no code to print. {answers[0].verdict}")
    else:
        console = Console()
        for index, advice in enumerate(answers):
            if index:
                console.print()
            print_advice(advice, console, framework)
    if not answers or not all(advice.winner for advice in answers):
        raise typer.Exit(1)
