"""Progress on standard error: live bars in a terminal, and plain lines in a log."""

import math
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column
from rich.text import Text

from optlab.analysis.units import as_loss, counted
from optlab.catalog.param_groups import flat_options
from optlab.launch.launcher import Forecast, Listener
from optlab.report.text import visible
from optlab.schema.result import Result
from optlab.schema.trial import Trial

_SECONDS_BETWEEN_LINES = 15.0
_START_SECONDS = 3.0
"""About what a trial takes beyond its budget of seconds, to weigh it for the time left."""


@dataclass
class _Running:
    bar: TaskID
    logged_at: float
    weight: float
    done: float = 0.0


class ProgressDisplay(Listener):
    """One count and one time left for all the rounds of a run."""

    def __init__(self, quiet: bool = False, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True)
        self._quiet = quiet
        self._live = self._console.is_terminal and not quiet
        self._bars = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
            BarColumn(bar_width=12),
            TextColumn("{task.fields[state]}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._live,
            refresh_per_second=2,  # drawing takes processor time from the trial
        )
        self._overall = self._bars.add_task("", total=1, state="", visible=False)
        self._lock = threading.Lock()
        self._running: dict[str, _Running] = {}
        self._later = Forecast(0)
        self._waiting: dict[str, float] = {}
        """The weights of this round's unfinished trials."""
        self._finished = self._cached = 0
        self._weight_done = 0.0
        self._since: float | None = None
        self._deadline: float | None = None
        self._tried: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        """By label and option, the values that tuning has asked for."""
        self.leader: str | None = None
        """Of a search, so far."""

    def __enter__(self) -> Self:
        if self._live:
            self._bars.start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._live:
            self._bars.stop()
        if self._cached and self._since is None and self._deadline is None and not failure:
            self.say(f"0 trials to run, {self._cached:,} cached", "bold")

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

    def expect(self, later: Forecast) -> None:
        self._later = later

    def planned(self, missing: list[Trial], stored: int) -> None:
        self._waiting = {trial.id: _weight(trial.cell.train.seconds) for trial in missing}
        self._cached += stored
        for trial in missing:
            if trial.purpose == "tune":
                for name, value in _options(trial).items():
                    self._tried[trial.cell.label][name].add(value)
        if missing and self._since is None:
            self._since = time.monotonic()
            if self._deadline is None:
                about, cached = "About " * self._later.rough, f", {self._cached:,} cached"
                trials = counted(self._total, "trial")
                self.say(f"{about}{trials} to run{cached * (self._cached > 0)}", "bold")
        if missing:
            self._show_overall()

    def started(self, trial: Trial) -> None:
        with self._lock:
            bar = self._bars.add_task(visible(self._name(trial)), total=1, state="starting")
            weight = self._waiting.get(trial.id, 0.0)
            self._running[trial.id] = _Running(bar, time.monotonic(), weight)

    def progressed(self, trial: Trial, step: int, loss: float | None) -> None:
        with self._lock:
            running, steps = self._running[trial.id], trial.cell.train.steps
            running.done = step / steps
            shown = f", loss {as_loss(loss)}" if loss is not None and math.isfinite(loss) else ""
            end = "" if trial.purpose == "calibrate" else f"/{steps:,}"
            state = f"step {step:,}{end}{shown}"
            self._bars.update(running.bar, completed=running.done, state=state)
            self._show_overall()
            if not self._live and time.monotonic() - running.logged_at > _SECONDS_BETWEEN_LINES:
                running.logged_at = time.monotonic()
                self.say(f"  {self._name(trial)}: {state}{self._time_left()}")

    def finished(self, result: Result) -> None:
        with self._lock:
            trial = result.trial
            if running := self._running.pop(trial.id, None):
                self._bars.remove_task(running.bar)
            self._finished += 1
            self._weight_done += self._waiting.pop(trial.id, 0.0)
            if trial.purpose == "count":  # which says nothing of how long training takes
                self._since, self._weight_done = time.monotonic(), 0.0
            outcome = ": ".join(filter(None, [result.status, result.reason])).removesuffix(".")
            if result.status == "ok" and result.val_loss is not None:
                outcome += f", step {len(result.losses):,}, val loss {as_loss(result.val_loss)}"
            line = f"[{self._count()}] {self._name(trial, result.lr)}: {outcome}{self._time_left()}"
            if self._deadline is None or not self._live:  # a search has hundreds of trials
                self.say(line, "" if result.status == "ok" else "yellow")
            self._show_overall()

    @property
    def share_done(self) -> float:
        """Of the whole run."""
        return self._share_and_left()[0]

    @property
    def _total(self) -> int:
        return self._finished + len(self._waiting) + self._later.trials

    def _count(self) -> str:
        if self._deadline is not None:  # a search runs as many as it has time for
            return str(self._finished)
        return f"{self._finished}/{'~' * self._later.rough}{self._total}"

    def _show_overall(self) -> None:
        self._bars.update(
            self._overall,
            description="whole run",
            visible=True,
            completed=self.share_done,
            state=f"{self._count()} trials{self._time_left()}",
        )

    def _share_and_left(self) -> tuple[float, float | None]:
        """The share of the run that is done, and the seconds left where they can be told."""
        elapsed = time.monotonic() - (self._since or time.monotonic())
        if self._deadline is not None:
            left = max(self._deadline - time.monotonic(), 1.0)
            return elapsed / (elapsed + left), left
        done = self._weight_done + sum(each.done * each.weight for each in self._running.values())
        later = self._later.trials * _weight(self._later.seconds_each)
        whole = self._weight_done + sum(self._waiting.values()) + later
        if not 0 < done < whole:
            return float(done > 0), None
        return done / whole, elapsed * (whole - done) / done

    def _time_left(self) -> str:
        left = self._share_and_left()[1]
        return "" if left is None else f", {_roughly(left)} left"

    def _name(self, trial: Trial, lr_used: float | None = None) -> str:
        label = trial.cell.label
        words = {"calibrate": "timing", "count": "counting the data of", "estimate": "estimating"}
        if measuring := words.get(trial.purpose):
            return f"{measuring} {label}"
        if trial.purpose != "tune":
            return f"{'repeating ' * (trial.purpose == 'control')}{label}, seed {trial.seed}"
        # A first trial of the user's optimizer has no lr, and runs at that optimizer's default.
        options = ({"lr": f"{lr_used:.3g}"} if lr_used else {}) | _options(trial)
        varied = [name for name, values in self._tried[label].items() if len(values) > 1]
        shown = (name for name in dict.fromkeys(["lr", *varied]) if name in options)
        return ", ".join([f"tuning {label}", *(f"{name} {options[name]}" for name in shown)])


def _options(trial: Trial) -> dict[str, str]:
    options = flat_options(trial.cell.choices["optimizer"].options) | {"seed": trial.seed}
    return {
        name: f"{value:.3g}" if isinstance(value, float) else str(value)
        for name, value in options.items()
        if value is not None
    }


def _weight(budget_seconds: float | None) -> float:
    return _START_SECONDS + (budget_seconds or 0.0)


def _roughly(seconds: float) -> str:
    if seconds < 120:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
