"""Progress on standard error: live bars in a terminal, and plain lines in a log."""

import math
import threading
import time
from dataclasses import dataclass
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.text import Text

from optlab.analysis.units import as_loss, as_seconds, counted
from optlab.launch.launcher import Listener
from optlab.report.text import visible
from optlab.schema.result import Result
from optlab.schema.trial import Trial

_SECONDS_BETWEEN_LINES = 15.0


@dataclass
class _Running:
    bar: TaskID
    logged_at: float
    done: float = 0.0


class ProgressDisplay(Listener):
    def __init__(self, quiet: bool = False, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True)
        self._quiet = quiet
        self._live = self._console.is_terminal and not quiet
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[state]}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._live,
            refresh_per_second=2,  # drawing takes processor time from the trial
        )
        self._lock = threading.Lock()
        self._running: dict[str, _Running] = {}
        self._total = self._finished = 0
        self._since = time.monotonic()
        self._deadline: float | None = None
        self.leader: str | None = None
        """Of a search, so far."""

    def __enter__(self) -> Self:
        if self._live:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bars.stop()

    def say(self, message: str, style: str = "") -> None:
        if not self._quiet:
            self._console.print(Text(visible(message), style), soft_wrap=True)

    def warn(self, message: str) -> None:
        if self._quiet:
            super().warn(message)
        self.say(f"warning: {message}", "yellow")

    def stage(self, name: str, leader: str | None, seconds_left: float) -> None:
        self._deadline, self.leader = time.monotonic() + seconds_left, leader or self.leader
        leads = f"; {self.leader} leads" if self.leader else ""
        self.say(f"{name.capitalize()}{leads}{self._time_left()}", "bold")

    def outdated(self, cause: str, results: int) -> None:
        self.say(f"{counted(results, 'stored result')} out of date: {cause} changed")

    def planned(self, missing: list[Trial], stored: int) -> None:
        self._total, self._finished, self._since = len(missing), 0, time.monotonic()
        if (missing or stored) and self._deadline is None:
            cached = f", {stored:,} cached" * (stored > 0)
            self.say(f"{counted(len(missing), 'trial')} to run{cached}", "bold")

    def started(self, trial: Trial) -> None:
        with self._lock:
            bar = self._bars.add_task(visible(_name(trial)), total=1, state="starting")
            self._running[trial.id] = _Running(bar, time.monotonic())

    def progressed(self, trial: Trial, step: int, loss: float | None) -> None:
        with self._lock:
            running, steps = self._running[trial.id], trial.cell.train.steps
            running.done = step / steps
            shown = f", loss {as_loss(loss)}" if loss is not None and math.isfinite(loss) else ""
            end = "" if trial.purpose == "calibrate" else f"/{steps:,}"
            state = f"step {step:,}{end}{shown}{self._time_left()}"
            self._bars.update(running.bar, completed=running.done, state=state)
            if not self._live and time.monotonic() - running.logged_at > _SECONDS_BETWEEN_LINES:
                running.logged_at = time.monotonic()
                self.say(f"  {_name(trial)}: {state}")

    def finished(self, result: Result) -> None:
        with self._lock:
            if running := self._running.pop(result.trial.id, None):
                self._bars.remove_task(running.bar)
            self._finished += 1
            outcome = f"{result.status}: {result.reason}" if result.reason else result.status
            if result.status == "ok" and result.val_loss is not None:
                outcome += f", step {len(result.losses):,}, val loss {as_loss(result.val_loss)}"
            count = f"[{self._finished}/{self._total}]"
            line = f"{count} {_name(result.trial)}: {outcome}{self._time_left()}"
            if self._deadline is None or not self._live:  # a search has hundreds of trials
                self.say(line, "" if result.status == "ok" else "yellow")

    def _time_left(self) -> str:
        done = self._finished + sum(running.done for running in self._running.values())
        if self._deadline is not None:
            left = self._deadline - time.monotonic()
        elif 0 < done < self._total:
            left = (time.monotonic() - self._since) * (self._total - done) / done
        else:
            return ""
        return f", {as_seconds(max(1.0, round(left)))} left".replace(".00 ", " ").replace(
            ".0 ", " "
        )


def _name(trial: Trial) -> str:
    words = {"calibrate": "timing", "count": "counting the data of", "estimate": "estimating"}
    if measuring := words.get(trial.purpose):
        return f"{measuring} {trial.cell.label}"
    purpose = {"tune": "tuning ", "control": "repeating "}.get(trial.purpose, "")
    return f"{purpose}{trial.cell.label}, seed {trial.seed}"
