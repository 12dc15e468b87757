import json
import os
import statistics
import subprocess
import sys

import pytest
from support.command import optlab as command

from optlab.schema.result import Timing
from optlab.testing.rounds import rounds_of

pytest.importorskip("pytest_benchmark")

OPTIMIZERS = """
import time, torch

class Sleepy(torch.optim.SGD):
    def __init__(self, params, lr, pause):
        super().__init__(params, lr)
        self.pause = pause

    def step(self):
        time.sleep(self.pause)
        super().step()

class Idle(torch.optim.SGD):
    def step(self):
        pass
"""
SUITE = """
workload: {name: mlp, size: tiny}
measure: optimizer-step
train: {steps: 4, batch_size: 2, untimed_steps: 2}
vary:
  optimizer:
    - {target: "own.py:Sleepy", lr: 0.1, pause: 0.02, label: sleepy}
    - {target: "own.py:Idle", label: idle}
  precision: [fp32, tf32]
"""


def run_pytest(folder, *arguments):
    words = [sys.executable, "-m", "pytest", "-rsf", "-p", "no:cacheprovider", *arguments]
    # pytest-benchmark switches itself off where it finds the variables of an xdist worker.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    (folder / "own.py").write_text(OPTIMIZERS)
    (folder / "suite.yaml").write_text(SUITE)
    options = ["--optlab-device=cpu", "--benchmark-json=out.json", "--benchmark-autosave"]
    return folder, run_pytest(folder, "-p", "optlab.testing", "suite.yaml", *options).stdout


def test_only_a_cell_that_ran_as_labelled_yields_a_timing(first_run):
    folder, out = first_run
    assert "1 failed, 1 passed, 1 skipped" in out, out
    assert "unavailable: tf32 needs" in out
    assert "inactive: training: expected the trainable weights to move" in out
    (timed,) = json.loads((folder / "out.json").read_text())["benchmarks"]
    assert timed["name"] == "test_cell[sleepy/fp32]"
    assert timed["stats"]["min"] >= 0.02
    assert timed["stats"]["rounds"] == 4


def test_report_reads_the_rows_back(first_run):
    path = first_run[0] / "out.json"
    (row,) = json.loads(command("report", path, "--format", "json")[1])
    assert (row["label"], row["precision"], row["lr"]) == ("sleepy / fp32", "fp32", 0.1)
    assert row["step_seconds"] == json.loads(path.read_text())["benchmarks"][0]["stats"]["mean"]
    assert row["weight_bytes"] == row["grad_bytes"] == 4 * row["parameters"]
    assert row["peak_bytes"] >= 2 * row["weight_bytes"]


def test_benchmark_compare_fails_on_a_slowdown(first_run):
    folder = first_run[0]
    (folder / "suite.yaml").write_text(SUITE.replace("0.02", "0.3"))
    options = ["-k", "sleepy", "--benchmark-compare", "--benchmark-compare-fail=min:100%"]
    done = run_pytest(folder, "-p", "optlab.testing", "suite.yaml", *options)
    assert done.returncode != 0
    assert "Performance has regressed" in done.stdout + done.stderr


def test_a_bad_suite_is_a_collection_error_with_its_line(tmp_path):
    (tmp_path / "bad.yaml").write_text("workload: gpt\nsedes: 1\n")
    (tmp_path / "test_mine.py").write_text(
        "from optlab.testing import benchmarks\n"
        "pytest_plugins = ['optlab.testing']\n"
        "test_mine = benchmarks('bad.yaml')\n"
    )
    out = run_pytest(tmp_path).stdout
    assert "bad.yaml:2: sedes: unknown key" in out
    assert "Traceback" not in out


def test_rounds_weigh_steps_equally_and_stop_at_the_last_whole_period():
    blocks = [(3, 3.0), (1, 5.0), (1, 9.0)]
    rounds = rounds_of([Timing(step_seconds=2.0, samples_per_step=1, blocks=blocks)])
    assert rounds == [1.0, 3.0]
    assert statistics.fmean(rounds) == 2.0
