import signal
import threading
import time

import psutil
import pytest
from support.spreading import Gate, losses, results

import optlab
from optlab.catalog.host import Host
from optlab.config.suite import load_suite
from optlab.launch.devices import DevicesLauncher, assign_devices
from optlab.launch.launcher import Listener
from optlab.launch.local import Lane
from optlab.launch.options import LaunchOptions
from optlab.launch.workers import Workers
from optlab.plan.cells import expand, trials_of
from optlab.schema.result import Provenance, Result
from optlab.schema.trial import Choice
from optlab.store import ResultFolder

GPUS = Host("cuda", device_count=4, threads=16)


@pytest.mark.parametrize("devices", ["3,1", " cuda:3, CUDA:1", [3, 1]])
def test_lanes_see_only_the_devices_that_were_named(devices, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    names, environment = assign_devices(devices, GPUS)
    assert names == ["cuda:0", "cuda:1"]
    assert environment["CUDA_VISIBLE_DEVICES"] == "3,1"
    assert environment["OMP_NUM_THREADS"] == "8"


def test_indices_count_within_the_devices_that_are_visible(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,GPU-6a,7")
    assert assign_devices("0,2", GPUS)[1]["CUDA_VISIBLE_DEVICES"] == "4,GPU-6a"
    assert assign_devices("all", GPUS)[1]["CUDA_VISIBLE_DEVICES"] == "4,5,GPU-6a,7"


@pytest.mark.parametrize(
    ("devices", "host", "cause"),
    [
        ("0,0", GPUS, "twice"),
        ("0,4", GPUS, "no device 4"),
        ("cpu,0", GPUS, "one type"),
        ("cuda:0,xpu:1", GPUS, "one type"),
        ("", GPUS, "must be all"),
        ("0,1", Host("cpu"), "no GPU"),
    ],
)
def test_bad_devices_are_refused(devices, host, cause):
    with pytest.raises(optlab.InputError, match=cause):
        assign_devices(devices, host)


def test_devices_must_agree_with_the_other_options():
    assert LaunchOptions.parse("cpu,cpu", None, "local").device("auto") == "cpu"
    with pytest.raises(optlab.InputError, match="disagrees"):
        LaunchOptions.parse("0,1", None, "local").device("cuda:1")
    with pytest.raises(optlab.InputError, match="--gpus"):
        LaunchOptions.parse("0,1", None, "slurm")


def test_a_trial_with_several_ranks_runs_alone(tmp_path):
    [single] = expand(load_suite({"workload": "mlp"}), Host("cpu"))
    ddp = Choice(axis="parallel", name="ddp", label="ddp", options={"ranks": 2})
    trials = trials_of([single, single.replace(choices=single.choices | {"parallel": ddp})], [0, 1])
    both, running, company = threading.Barrier(2), set(), {}

    class Watched(DevicesLauncher):
        def _run(self, trial, workers, device):
            running.add(trial.id)
            if trial.cell == single:
                both.wait(30)
            time.sleep(0.05)
            company[trial.id] = running - {trial.id}
            running.remove(trial.id)
            return Result(trial=trial, status="ok")

    lanes = [Lane(Workers(), "cpu"), Lane(Workers(), "cpu")]
    common = (ResultFolder(tmp_path), Host("cpu"), Provenance(optlab="0"), Listener(), False)
    assert len(Watched(*common, lanes[0].workers, "cpu", lanes).launch(trials)) == 4
    assert [company[trial.id] for trial in trials[1::2]] == [set(), set()]


def test_interrupting_two_lanes_leaves_no_process_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    gate, out = Gate(tmp_path, monkeypatch), tmp_path / "out"
    suite = gate.suite(seeds=[0, 1, 2, 3])
    gate.hold(1, 2)
    with gate.command(suite, "--out", out, "--devices", "cpu,cpu") as run:
        assert [gate.held(1).threads, gate.held(2).threads] == [1, 1]
        family = psutil.Process(run.pid).children(recursive=True)
        assert len(family) >= 4
        run.send_signal(signal.SIGINT)
        assert run.wait(120) == 130
        assert not [process for process in family if process.is_running()]
        assert "distort each other" in run.said()
        assert "Traceback" not in run.said()
    assert list(results(out)) == [("adamw", 0)]
    assert sorted(start.seed for start in gate.starts()) == [0, 1, 2]

    gate.release(1, 2)
    with pytest.warns(UserWarning, match="distort"):
        optlab.run(suite, out, devices=["cpu", "cpu"], progress=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    optlab.run(suite, tmp_path / "alone", device="cpu", progress=False)
    assert len(losses(out)) == 4
    assert losses(out) == losses(tmp_path / "alone")


@pytest.mark.gpu
def test_all_gpus_run_a_suite(tmp_path, monkeypatch):
    suite = Gate(tmp_path, monkeypatch).suite()
    optlab.run(suite, tmp_path / "out", devices="all", progress=False)
    found = results(tmp_path / "out").values()
    assert [(result.status, result.host.device) for result in found] == [("ok", "cuda")] * 2
