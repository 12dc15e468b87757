"""Checkpoints with real processes, signals and ranks."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import resumable
from support.resumable import NET, files, sitting
from support.trials import cell

from optlab.launch.attempt import attempt
from optlab.launch.workers import Workers
from optlab.schema.result import Result
from optlab.schema.trial import Trial

WAITING = """
import os, time
import resumable

def make(flag):
    passes = []
    def wait(model):
        passes.append(model.training)
        if sum(passes) == 8 and not os.path.exists(flag + "-done"):
            open(flag, "w").close()
            while not os.path.exists(flag + "-done"):
                time.sleep(0.01)
    resumable.before_forward.append(wait)
    return resumable.make()
"""


@pytest.fixture
def waiting(tmp_path):
    """A workload that stands still in its seventh step, from making `flag` until `flag-done`."""
    shutil.copy(resumable.__file__, tmp_path)
    (tmp_path / "waiting.py").write_text(WAITING)
    return {"target": f"{tmp_path / 'waiting.py'}:make", "flag": str(tmp_path / "flag")}


@pytest.fixture(scope="module")
def workers():
    with Workers() as started:
        yield started


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_command_saves_when_every_process_gets_sigterm_and_then_resumes(waiting, tmp_path):
    train = {"steps": 40, "batch_size": 4, "workers": 1}
    (tmp_path / "suite.json").write_text(json.dumps({"workload": waiting, "train": train}))
    command = [
        sys.executable,
        "-m",
        "optlab",
        "run",
        "suite.json",
        "--out",
        "out",
        "--device",
        "cpu",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: (tmp_path / "flag").exists() or process.poll() is not None)
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            each.send_signal(signal.SIGTERM)  # as a scheduler does
        (tmp_path / "flag-done").touch()
    assert (process.returncode, files(tmp_path / "out")) == (130, ["step-7.rank-0.pt"])
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    [path] = (tmp_path / "out" / "trials").glob("*.json")
    resumed = Result.model_validate_json(path.read_text())
    assert (resumed.details["resumed_at"], files(tmp_path / "out")) == ([7], [])
    assert resumed.losses == sitting(None, train=train).losses


def test_a_timeout_saves_and_stays_a_timeout(workers, tmp_path):
    trial = Trial(cell=cell(NET, {"steps": 10**7, "timeout": 3}), seed=0)
    workers.host("cpu")
    result = attempt(workers, trial, "cpu", tmp_path, lambda update: None)
    assert (result.status, result.stopped_from_outside) == ("timeout", False)
    if steps := len(result.losses):  # a busy machine may not reach the first
        assert f"with a checkpoint of step {steps}" in result.reason
        assert files(tmp_path) == [f"step-{steps}.rank-0.pt"]


def test_ranks_stop_together_and_resume_from_a_step_that_all_have(workers, tmp_path):
    def run(folder, progress=lambda update: None):
        return attempt(workers, trial, "cpu", tmp_path / folder, progress)

    def stop_one_rank(update):
        if update["step"] >= 2 and not signalled:
            server = psutil.Process(workers._process.pid)
            signalled.append(server.children()[-1].send_signal(signal.SIGTERM))

    signalled = []
    trial = Trial(cell=cell(NET, {"steps": 120, "eval_every": 10}, parallel="ddp"), seed=0)
    unbroken, stopped = run("unbroken"), run("broken", stop_one_rank)
    step = len(stopped.losses)
    assert stopped.stopped_from_outside, stopped.reason
    assert files(tmp_path / "broken") == [f"step-{step}.rank-{rank}.pt" for rank in (0, 1)]
    # As if one rank had been killed while the other finished a later save.
    first = Path(tmp_path, "broken", "checkpoints", trial.id, f"step-{step}.rank-0.pt")
    shutil.copy(first, first.with_name("step-119.rank-0.pt"))
    resumed = run("broken")
    assert (resumed.details["resumed_at"], resumed.losses) == ([step], unbroken.losses)
    assert files(tmp_path / "broken") == []


@pytest.mark.slow
def test_memory_stays_flat_over_100_000_steps(tmp_path):
    sizes, passes = [], iter(range(10**6))

    def measure(model):
        if next(passes) % 20_000 == 0:
            sizes.append(psutil.Process().memory_info().rss)

    resumable.before_forward.append(measure)
    try:
        train = {"steps": 100_000, "save_every": 5000, "eval_every": 10_000}
        assert len(sitting(tmp_path, train=train).losses) == 100_000
    finally:
        resumable.before_forward.clear()
    assert sizes[-1] - sizes[1] < 8 * 2**20, sizes
