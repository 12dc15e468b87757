"""Searches on the simulated device, over several devices and on Slurm."""

import gc
import json
from dataclasses import dataclass

import pytest
import torch
from support import simulated, slurm
from support.command import optlab as command
from support.results import read
from support.trials import host

from optlab.config.suite import load_suite
from optlab.launch.launcher import Launcher, Listener
from optlab.launch.search import complete_search
from optlab.plan.search.stages import Question
from optlab.report.search import Answer
from optlab.schema.result import Provenance
from optlab.store import ResultFolder
from optlab.worker.process.outcome import run_trial
from optlab.worker.process.recorder import TrialContext

WIDE = {"name": "mlp", "depth": 1, "width": 256}
SMALL = ["workload={name: mlp, size: tiny}", "train={steps: 24, batch_size: 8, threads: 1}"]


@dataclass
class OnTheDevice(Launcher):
    def launch(self, trials):
        return [self._run(trial) for trial in trials]

    def _run(self, trial):
        gc.collect()  # the last trial's tensors, which a process of its own would have freed
        return self.store(run_trial(TrialContext(trial, self.host, torch.device("npu", 0))))


def search_on_the_device(suite, out, memory):
    launcher = OnTheDevice(
        ResultFolder(out), host("npu"), Provenance(optlab="0"), Listener(), False
    )
    complete_search(Question(3600, memory), load_suite(suite), launcher)


def search_under(cap, out, optimizers, train):
    suite = {"workload": WIDE, "train": train, "matrix": {"optimizer": optimizers}}
    simulated.call(search_on_the_device, suite, out, cap, cap=cap)
    return Answer.of(out, read(out))


@pytest.mark.parametrize(
    ("batch_size", "share", "winner"),
    [(4, 0.8, "sgd"), pytest.param(2048, 0.7, None, marks=pytest.mark.slow)],
    ids=["state", "activations"],
)
def test_it_finds_a_set_up_under_a_cap_that_adamw_exceeds(tmp_path, batch_size, share, winner):
    train = {"steps": 8, "batch_size": batch_size, "eval_samples": 8}
    cap = int(share * simulated.trial(WIDE, train).highest_bytes)
    assert simulated.trial(WIDE, train, cap=cap).result.status == "oom"
    answer = search_under(cap, tmp_path, ["adamw", {"name": "sgd", "momentum": 0}], train)
    cell = answer.advice.winner.cell
    assert cell.samples_per_step == batch_size
    assert simulated.run(cell, cap=cap).result.status == "ok"
    assert cell.choices["optimizer"].name == (winner or cell.choices["optimizer"].name)
    assert bool(winner) == any("does not fit" in note for note in answer.record.notes)


@pytest.mark.slow
def test_it_says_when_only_lora_would_fit(tmp_path):
    pytest.importorskip("peft")
    train = {"steps": 8, "batch_size": 2, "eval_samples": 8}
    cap = int(0.5 * simulated.trial(WIDE, train).highest_bytes)
    answer = search_under(cap, tmp_path, ["adamw", "adam"], train).as_data()
    assert answer["winner"] is None
    assert "adapter: lora does" in answer["notes"][-1]
    assert {"adamw", "adam"} <= {row["optimizer"] for row in answer["dropped"]}


def answers_and_then_trains_nothing(out, *options):
    arguments = ("search", *SMALL, "matrix.optimizer=[adamw,sgd]", "--time", "1h", "--out", out)
    status, printed, _ = command(*arguments, "--format", "json", *options)
    assert status == 0
    files = {path: path.stat().st_mtime_ns for path in out.glob("trials/*.json")}
    assert json.loads(printed)["trials"] == len(files)
    assert command(*arguments, "--format", "json", *options)[1] == printed
    assert files == {path: path.stat().st_mtime_ns for path in out.glob("trials/*.json")}


@pytest.mark.slow
def test_it_runs_over_several_devices(tmp_path):
    answers_and_then_trains_nothing(tmp_path, "--devices", "cpu,cpu")
    assert "race" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_it_runs_on_slurm(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    with slurm.running_slurm(monkeypatch):
        options = ("--launcher", "slurm", "--device", "cpu")
        answers_and_then_trains_nothing(tmp_path, *options)
