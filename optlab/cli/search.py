"""`optlab search`."""

import json
import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from optlab.cli.arguments import DeviceOption, Format, launch_option, split_suite
from optlab.launch.flags import SEARCH_FLAGS, with_flags


@with_flags(launch_option, SEARCH_FLAGS)
def search(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SUITE] [KEY=VALUE]...",
            help="A suite, which needs only a workload (a tiny GPT by default), then overrides.",
        ),
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The budget for one device, such as 24GB.")
    ] = None,
    time: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Wall time, such as 90s or 2h. By default 30m."),
    ] = None,
    objective: Annotated[
        str, typer.Option(metavar="NAME", help="time, or loss to compare at equal steps.")
    ] = "time",
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the results. By default results/SUITE-search."),
    ] = None,
    device: DeviceOption = "auto",
    format: Annotated[Format, typer.Option(case_sensitive=False)] = Format.TABLE,
    **launch: Any,
) -> None:
    """Find the set-up that reaches a loss soonest, within a memory budget and a time."""
    from rich.console import Console

    from optlab.api import run_search
    from optlab.launch.torchrun import follow, is_follower
    from optlab.report.progress import ProgressDisplay
    from optlab.report.search import print_answer

    if is_follower():
        follow()
        return
    suite, overrides = split_suite(words, default="search")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    display = ProgressDisplay()
    try:
        answer = run_search(suite, out, overrides, memory, time, objective, device, display, launch)
    except KeyboardInterrupt:
        leader = f" The leader so far is {display.leader}." if display.leader else ""
        display.say(f"Interrupted.{leader} The same command goes on with the search.")
        raise typer.Exit(130) from None
    if format is Format.JSON:
        typer.echo(json.dumps(answer.as_data(), indent=2))
    else:
        print_answer(answer, Console())
    if answer.record.winner is None:
        raise typer.Exit(1)
    if (report := answer.folder / "report.html").exists():
        display.say(f"Report: {report}")
