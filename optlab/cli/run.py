"""`optlab run`."""

import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from optlab.cli.arguments import Device, SuiteAndOverrides, split_suite


def _slurm(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="For each Slurm job")


def run(
    words: SuiteAndOverrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default results/<suite>.")
    ] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Run failed trials again.")] = False,
    device: Device = "auto",
    devices: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="One trial at a time on each: 0,1 or all or cpu,cpu."),
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Run only part I of N, counted from 1.")
    ] = None,
    launcher: Annotated[str, typer.Option(metavar="NAME", help="local or slurm.")] = "local",
    partition: Annotated[str | None, _slurm("NAME", "The partition.")] = None,
    gpus: Annotated[str | None, _slurm("N", "GPUs: 1, or a100:2. None by default.")] = None,
    time_limit: Annotated[str | None, _slurm("TIME", "90, 4h or 04:00:00. 1h by default.")] = None,
    cpus: Annotated[int | None, _slurm("N", "Cores.")] = None,
    memory: Annotated[str | None, _slurm("SIZE", "Main memory, such as 32G.")] = None,
    account: Annotated[str | None, _slurm("NAME", "The account to charge.")] = None,
    sbatch: Annotated[
        list[str] | None, _slurm("KEY=VALUE", "Another option of sbatch. May be repeated.")
    ] = None,
) -> None:
    """Train every cell of a suite that has no result yet, and compare them."""
    from rich.console import Console

    from optlab.api import write_report
    from optlab.launch.options import LaunchOptions
    from optlab.launch.suite_run import run_suite
    from optlab.launch.torchrun import follow, is_follower
    from optlab.report.progress import ProgressDisplay

    if is_follower():
        follow()
        return
    suite, overrides = split_suite(words)
    spread = LaunchOptions.parse(
        devices,
        shard,
        launcher,
        partition=partition,
        gpus=gpus,
        time_limit=time_limit,
        cpus=cpus,
        memory=memory,
        account=account,
        sbatch=sbatch,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    display = ProgressDisplay()
    try:
        with display:
            finished = run_suite(
                suite,
                overrides,
                out=out,
                device=device,
                retry=retry,
                listener=display,
                spread=spread,
                say=display.say,
                report=write_report,
            )
        if finished.empty_shard:
            return
        from optlab.report.terminal import print_table

        print_table(write_report(finished.folder, display), Console())
    except KeyboardInterrupt:
        display.say("Interrupted. Finished trials are kept; the same command does the rest.")
        raise typer.Exit(130) from None
    display.say(f"Report: {finished.folder / 'report.html'}")
    if not finished.any_cell_ok:
        raise typer.Exit(1)
