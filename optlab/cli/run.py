"""`optlab run`."""

import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from optlab.cli.arguments import DeviceOption, SuiteAndOverrides, launch_option, split_suite
from optlab.launch.flags import with_flags


@with_flags(launch_option)
def run(
    words: SuiteAndOverrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For the results. By default results/SUITE.")
    ] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Run failed trials again.")] = False,
    device: DeviceOption = "auto",
    **launch: Any,
) -> None:
    """Train every cell of a suite that has no result yet, and compare them."""
    from rich.console import Console

    from optlab.api import run_and_report
    from optlab.launch.options import LaunchOptions
    from optlab.launch.torchrun import follow, is_follower
    from optlab.report.progress import ProgressDisplay

    if is_follower():
        follow()
        return
    suite, overrides = split_suite(words)
    options = LaunchOptions.parse(**launch)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    display = ProgressDisplay()
    try:
        finished, comparison = run_and_report(
            suite, overrides, out, device, display, options, retry
        )
        if comparison is None:  # an empty shard
            return
        from optlab.report.terminal import print_table

        print_table(comparison, Console())
    except KeyboardInterrupt:
        display.say("Interrupted. Finished trials are kept; the same command does the rest.")
        raise typer.Exit(130) from None
    if (report := finished.folder / "report.html").exists():
        display.say(f"Report: {report}")
    if not finished.any_cell_ok:
        raise typer.Exit(1)
