"""`optlab selftest`."""

import os
import signal
import time
from pathlib import Path
from typing import Annotated

import typer

from optlab.cli.arguments import DeviceOption

_STYLES = {"failed": "bold red", "not run": "yellow"}


def selftest(
    device: DeviceOption = "auto",
    minutes: Annotated[
        str, typer.Option(metavar="N", help="It ends within this time, and says what did not fit.")
    ] = "8",
    out: Annotated[Path, typer.Option(metavar="DIR")] = Path("results/selftest"),
) -> None:
    """Check the meters, kernels and techniques on this device, and write a Markdown page."""
    started = time.monotonic()
    from optlab.analysis.units import counted, read_duration
    from optlab.launch.selftest.session import Findings, SelfTest
    from optlab.report.progress import ProgressDisplay
    from optlab.report.selftest import render_page, verdict
    from optlab.store import ResultFolder

    seconds = read_duration(minutes, "--minutes")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder, display = ResultFolder(Path(os.path.expanduser(out))), ProgressDisplay()
    page = folder.path / "selftest.md"

    def changed(findings: Findings, index: int | None) -> None:
        folder.write(page, render_page(findings))
        if index is not None:
            check, outcome = findings.outcomes[index]
            why = "" if outcome.status in ("passed", "measured") else f": {outcome.detail}"
            line = f"[{findings.seconds:3.0f} s] {check.title}: {outcome.status}{why}"
            display.say(line, _STYLES.get(outcome.status, ""))

    findings = SelfTest(folder.path, device, seconds, started, changed).run()
    typer.echo(verdict(findings))
    if findings.reused:
        display.say(f"{counted(findings.reused, 'result')} came from earlier runs.")
    if findings.counts["not run"]:
        display.say("The same command runs the rest. A slow check may need more --minutes.")
    display.say(f"Report: {page}")
    if findings.interrupted or not findings.ok:
        raise typer.Exit(130 if findings.interrupted else 1)
