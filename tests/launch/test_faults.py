"""Users' code that misbehaves or is edited, and signals to each process of a run."""

import os
import signal
import subprocess
import sys
from unittest import mock

import psutil
import pytest
from support.spreading import until

import optlab
from optlab.config.suite import load_suite
from optlab.launch import local
from optlab.launch.launcher import Listener
from optlab.launch.local import LocalLauncher
from optlab.launch.shapes import take_shapes
from optlab.launch.workers import Workers
from optlab.plan.cells import expand, trials_of
from optlab.schema.result import Provenance, Result
from optlab.store import ResultFolder

HEAD = """
import ctypes, errno, importlib, os, signal, subprocess, sys, time
from pathlib import Path
import numpy, optlab, torch
from support import toys
HERE = Path(__file__).parent

def leave_a_child(**options):
    (HERE / "pid").write_text(str(subprocess.Popen(["sleep", "600"], **options).pid))
"""
PLACES = {
    "import": "{}\ndef make():\n    return toys.regression()",
    "build": "def make():\n    {}\n    return toys.regression()",
    "step": "def act(step, loss):\n    if step == 3:\n        {}\n    return loss\n"
    "def make():\n    return toys.on_training_calls(act)",
}


@pytest.fixture
def project(tmp_path, workers, host):
    class Project:
        folder = ResultFolder(tmp_path / "out")

        def cells(self, code=None, train=None, **keys):
            if code:
                (tmp_path / "model.py").write_text(HEAD + code)
            suite = {
                "workload": f"{tmp_path}/model.py:make",
                "train": {"steps": 5, **(train or {})},
            }
            return expand(load_suite(suite | keys), host)

        def run(self, *arguments, workers=workers, **keys):
            common = (self.folder, host, Provenance(optlab="0"), Listener(), False)
            trials = trials_of(self.cells(*arguments, **keys), [0])
            return LocalLauncher(*common, workers, "cpu").complete(trials)

    return Project()


def has_ended(folder):
    try:
        return psutil.Process(int((folder / "pid").read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    "place", [*(pytest.param(x, marks=pytest.mark.slow) for x in ("import", "build")), "step"]
)
@pytest.mark.parametrize(
    ("fault", "reason", "runs_again"),
    [
        ("sys.exit()", "called exit()", False),
        ("os._exit(0)", "exited with status 0", False),
        ("ctypes.string_at(0)", "killed by SIGSEGV", False),
        ("raise ValueError(os.fsdecode(b'caf\\xe9'))", "ValueError: caf", False),
        ("os.kill(os.getpid(), signal.SIGINT)", "", True),
        ("raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))", "No space left", True),
    ],
)
def test_a_fault_is_a_result_and_leaves_no_process(
    project, tmp_path, place, fault, reason, runs_again
):
    [result] = project.run(PLACES[place].format(f"leave_a_child(start_new_session=True); {fault}"))
    assert (result.status, result.stopped_from_outside) == ("crashed", runs_again)
    assert reason in result.reason
    assert sys.platform != "linux" or has_ended(tmp_path)


LOSS = "def make():\n    return toys.with_loss(lambda model, batch: {})"


def test_a_mistake_in_the_workload_starts_one_trial_and_is_told_once(project):
    suite = {"matrix": {"optimizer": ["adamw", "sgd", "adam"]}}
    with pytest.warns(UserWarning, match=r"no technique applied.*IndexError.*model\.py") as told:
        results = project.run(LOSS.format("batch[2]"), **suite)
    assert [result.status for result in results] == ["crashed"] * 3
    assert [result.reason.startswith("not started") for result in results] == [False, True, True]
    assert len(told) == 1
    assert [x.finished_at for x in project.run(**suite)] == [x.finished_at for x in results]


def test_a_failure_that_a_technique_cures_stops_no_other_trial(project):
    loss = "toys.squared_error(model, batch) * (1 / torch.is_autocast_enabled('cpu'))"
    results = project.run(LOSS.format(loss), matrix={"precision": ["fp32", "bf16-mixed"]})
    assert [result.status for result in results] == ["crashed", "ok"]


def test_a_hang_at_import_ends_the_trial_and_the_plan(project, workers):
    code, train = PLACES["import"].format("time.sleep(600)"), {"timeout": 0.5}
    assert project.run(code, train)[0].status == "timeout"
    assert "within train.timeout" in take_shapes(workers, project.cells(code, train))[0]


def test_a_hang_at_import_ends_the_search_for_a_backend(tmp_path, workers):
    (tmp_path / "model.py").write_text(HEAD + PLACES["import"].format("time.sleep(600)"))
    suite = {"workload": f"{tmp_path}/model.py:make", "matrix": {"compile": "mine"}}
    with pytest.raises(optlab.InputError, match=r"within train\.timeout"):
        load_suite(suite, ["train.timeout=0.5"], workers.backends)


@pytest.mark.slow
def test_a_killed_server_leaves_no_process_and_costs_one_trial(project, tmp_path):
    fault = "leave_a_child(); os.kill(os.getppid(), signal.SIGKILL); time.sleep(600)"
    [result] = project.run(PLACES["step"].format(fault))
    assert result.stopped_from_outside
    until(lambda: has_ended(tmp_path), 30)
    assert project.run(PLACES["step"].format("pass"))[0].status == "ok"


def test_a_trial_that_ends_as_it_is_interrupted_is_stored(project):
    def attempt(workers, trial, *_):
        os.kill(os.getpid(), signal.SIGINT)
        until(lambda: workers.stopped, 30)
        return Result(trial=trial, status="ok")

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with mock.patch.object(local, "attempt", attempt), pytest.raises(KeyboardInterrupt):
            project.run(PLACES["build"].format("pass"), workers=Workers())
    finally:
        signal.signal(signal.SIGINT, before)
    # An interrupt that lands as the thread starts leaves the thread to finish alone.
    until(lambda: list(project.folder.results(pytest.fail)), 30)
    assert [result.status for result in project.folder.results(pytest.fail)] == ["ok"]


READER = """
sys.path.insert(0, str(HERE / "lib"))
import layers

class Lines(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(toys.points(int((HERE / "lazy.txt").read_text())))

def make():
    made = toys.regression(layers.WIDTH + int(numpy.loadtxt(HERE / "table.txt")))
    return optlab.Workload(made.model, made.loss, Lines(), made.val)
"""
OPTIMIZER = """
import importlib, torch
def make(params):
    return torch.optim.SGD(params, lr=importlib.import_module("rate").LR)
"""


def test_an_edit_reruns_the_trials_that_it_affects_and_no_others(project, tmp_path):
    (tmp_path / "lib").mkdir()
    files = {"lib/layers.py": "WIDTH = 4\n", "table.txt": "1", "lazy.txt": "16", "notes.txt": ""}
    for name, text in (files | {"mine.py": OPTIMIZER, "rate.py": "LR = 0.01"}).items():
        (tmp_path / name).write_text(text)
    suite = {
        "workload": [f"{tmp_path}/model.py:make", {"name": "gpt", "size": "tiny", "depth": 1}],
        "matrix": {"optimizer": ["sgd", f"{tmp_path}/mine.py:make"]},
        "exclude": [{"workload": "gpt", "optimizer": "sgd"}],
        "train": {"steps": 3, "batch_size": 2, "eval_samples": 2},
    }
    results = project.run(READER, **suite)
    assert [result.status for result in results] == ["ok"] * 3
    for name, text, affected in [
        ("notes.txt", "more", []),
        ("lib/layers.py", "WIDTH = 4\r\n", []),
        ("lib/layers.py", "WIDTH = 12\n", [0, 1]),
        ("table.txt", "2", [0, 1]),
        ("lazy.txt", "3", [0, 1]),
        ("rate.py", "LR = 0.005", [1, 2]),
    ]:
        (tmp_path / name).write_bytes(text.encode())
        earlier, results = results, project.run(**suite)
        assert [i for i in range(3) if results[i].finished_at != earlier[i].finished_at] == affected
        assert [i for i in range(3) if results[i].losses != earlier[i].losses] == affected


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("make = lambda: toys.regression()\noptlab.run('nowhere')", "ok", "has no main guard"),
        ("optlab.run('nowhere')\nmake = toys.regression", "invalid", "before it defines make"),
    ],
)
def test_a_target_that_runs_a_suite_does_not_start_it_again(project, code, status, words):
    [result] = project.run(code)
    assert result.status == status
    assert words in (result.reason or result.notes[0])


@pytest.mark.slow
def test_a_script_without_a_main_guard_can_be_its_own_workload(tmp_path):
    call = "print(*optlab.run({'workload': 'script.py:make', 'train': {'steps': 3}}).status)"
    (tmp_path / "script.py").write_text(f"{HEAD}\n{PLACES['build'].format('pass')}\n{call}")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "script.py"]
    assert subprocess.check_output(command, cwd=tmp_path, env=environment, timeout=300) == b"ok\n"
