"""`optlab run`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from optlab.cli.arguments import Device, SuiteAndOverrides, split_suite


def run(
    words: SuiteAndOverrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default results/<suite>.")
    ] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Run failed trials again.")] = False,
    device: Device = "auto",
) -> None:
    """Train every cell of a suite that has no result yet, and compare them."""
    from rich.console import Console

    from optlab.api import write_report
    from optlab.launch.suite_run import run_suite
    from optlab.report import print_table
    from optlab.report.progress import ProgressDisplay

    suite, overrides = split_suite(words)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    display = ProgressDisplay()
    try:
        with display:
            finished = run_suite(
                suite, overrides, out=out, device=device, retry=retry, listener=display
            )
    except KeyboardInterrupt:
        display.say("Interrupted. Finished trials are kept; the same command does the rest.")
        raise typer.Exit(130) from None
    print_table(write_report(finished.folder, display), Console())
    display.say(f"Report: {finished.folder / 'report.html'}")
    if not finished.any_cell_ok:
        raise typer.Exit(1)
