import io
import math
import re
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from rich.console import Console
from support.results import HOST

from optlab.config.suite import load_suite
from optlab.launch.launcher import Launcher
from optlab.launch.suite_run import complete_suite
from optlab.report import progress
from optlab.schema.result import Provenance, Result, Timing
from optlab.store import ResultFolder

SUITE = {"workload": "gpt", "seeds": [0, 1], "matrix": {"optimizer": ["adamw", "sgd"]}}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@dataclass
class Simulated(Launcher):
    """A trial takes its budget of seconds, or else 4, after 3 seconds to start."""

    clock: SimpleNamespace

    def launch(self, trials):
        return list(map(self.run, trials))

    def run(self, trial):
        self.listener.started(trial)
        self.clock.now += 3 + (trial.cell.train.seconds or 4)
        self.listener.progressed(trial, trial.cell.train.steps, 2.0)
        loss = 2 + math.log10(trial.cell.choices["optimizer"].options["lr"] / 0.01) ** 2
        timing = Timing(step_seconds=0.1, samples_per_step=16)
        result = self.store(Result(trial=trial, status="ok", val_loss=loss, timing=timing))
        self.listener.finished(result)
        return result


def log_of(folder, clock, terminal=False, **more):
    out = io.StringIO()
    console = Console(file=out, force_terminal=terminal, width=80)
    with progress.ProgressDisplay(console=console) as display:
        common = (ResultFolder(folder), HOST, Provenance(optlab="0"), display, False)
        complete_suite(load_suite(SUITE | more), Simulated(*common, clock))
    return out.getvalue()


def counts(log):
    return [(int(a), int(b)) for a, b in re.findall(r"^\[(\d+)/~?(\d+)]", log, re.MULTILINE)]


def test_a_plain_run_counts_its_repeats_of_the_baseline_from_the_start(tmp_path, clock):
    log = log_of(tmp_path, clock)
    assert log.startswith("6 trials to run\n[1/6] adamw, seed 0: ok")
    assert counts(log) == [(n, 6) for n in range(1, 7)]
    assert log_of(tmp_path, clock) == "0 trials to run, 6 cached\n"
    assert counts(log_of(tmp_path, clock, seeds=[0, 1, 2])) == [(1, 2), (2, 2)]


def test_one_count_and_one_time_left_cover_tuning_and_what_follows(tmp_path, clock):
    log = log_of(tmp_path, clock, tune={"trials": 5})
    assert re.findall(".*to run.*", log) == ["About 16 trials to run"]
    assert counts(log) == [(n, 16) for n in range(1, 17)]
    assert re.findall(r"(\d+) s left", log) == [str(7 * n) for n in range(15, 0, -1)]
    assert re.findall(r"tuning adamw, lr ([\d.]+):", log)[:3] == ["0.001", "0.0032", "0.00032"]


def test_other_tuned_options_are_named_once_they_vary(tmp_path, clock):
    log = log_of(tmp_path, clock, tune={"trials": 8, "options": {"weight_decay": [0.0, 0.25]}})
    assert re.search(r"tuning adamw, lr [\d.]+, weight_decay 0.25:", log)


def test_the_time_left_while_calibrating_allows_for_the_longer_trials_to_come(tmp_path, clock):
    log = log_of(tmp_path, clock, train={"seconds": 60}, tune={"trials": 3})
    first = next(line for line in log.splitlines() if line.startswith("[1/"))
    assert "timing adamw" in first
    assert int(re.search(r"(\d+) min left", first)[1]) == pytest.approx(clock.now / 60, abs=1)
    assert {total for _, total in counts(log)} == {len(counts(log))}


def test_a_terminal_has_a_bar_for_the_whole_run_beside_the_trials(tmp_path, clock):
    log = log_of(tmp_path, clock, terminal=True, tune={"trials": 3})
    assert re.search(r"whole run .*0/~12 trials.*\n.*tuning adamw, lr 0.001 .*starting", log)
