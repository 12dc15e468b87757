import importlib.util
import signal
from dataclasses import replace

import pytest
from support import slurm
from support.cells import run_cell
from support.command import optlab as command
from support.spreading import STEPS, Gate, losses, results, until

import optlab
from optlab.catalog.host import Host
from optlab.config.suite import load_suite
from optlab.launch.provenance import drift
from optlab.launch.slurm.cluster import Cluster
from optlab.launch.slurm.resources import Resources
from optlab.plan.cells import expand

SLURM = ("--launcher", "slurm", "--device", "cpu")


@pytest.fixture(scope="module")
def daemons():
    pytest.importorskip("submitit")
    with pytest.MonkeyPatch.context() as patch, slurm.running_slurm(patch):
        yield


@pytest.fixture
def cluster(daemons):
    yield
    slurm.cancel_all()


@pytest.fixture
def gate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return Gate(tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        optlab.run(Gate(folder, patch).suite(), folder / "out", device="cpu", progress=False)
    found = losses(folder / "out")
    assert len(found) == 2
    return found


def test_a_cancelled_job_runs_again_and_gives_the_local_losses(cluster, gate, local, tmp_path):
    out = tmp_path / 'it\'s $(touch made) `touch made` "#1"'
    suite = gate.suite(name="a;\n#SBATCH --hold\ntouch made")
    comment = "it's $(touch made) #1"
    options = ("--partition", "main", "--time-limit", "2h", "--sbatch", f"comment={comment}")
    arguments = (suite, "--out", out, *SLURM, *options)
    gate.hold(1)
    with gate.command(*arguments) as run:
        job = gate.held(1).job
        asked = slurm.ask("squeue", "--noheader", "--jobs", job, "--format=%P|%l|%K|%k")
        assert asked.strip() == f"main|2:00:00|1|{comment}"
        slurm.ask("scancel", job)
        assert run.wait(180) == 1
    assert results(out)["adamw", 0].status == "ok"
    assert results(out)["adamw", 1].stopped_from_outside
    until(lambda: not slurm.jobs())
    assert len(gate.starts()) == 2, "nothing but the user resubmits a cancelled job"

    gate.release(1)
    assert command("run", *arguments)[0] == 0
    assert losses(out) == local
    assert sorted(start.seed for start in gate.starts()) == [0, 1, 1]
    assert not list(tmp_path.rglob("made"))

    submitted = slurm.jobs("all")
    assert command("run", *arguments)[0] == 0
    assert slurm.jobs("all").keys() == submitted.keys()


def test_trials_resume_after_preemption_and_after_the_time_limit(cluster, gate, local, tmp_path):
    arguments = (gate.suite(), "--out", tmp_path / "out", *SLURM)
    gate.hold(0, 1)
    with gate.command(*arguments) as first:
        held = [gate.held(0), gate.held(1)]
        first.send_signal(signal.SIGINT)
        assert first.wait(60) == 130
        assert "scancel --me --name optlab-suite" in first.said()
    submitted = slurm.jobs()
    with gate.command(*arguments) as second:
        until(lambda: "queue already: 2" in second.said())
        assert slurm.jobs() == submitted

        slurm.ask("scancel", "--batch", "--signal=USR2", held[1].job)  # as near the time limit
        until(lambda: slurm.jobs()[held[1].job] == "PENDING")
        assert slurm.jobs()[held[0].job] == "RUNNING"
        urgent = ("--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true")
        slurm.ask("sbatch", *urgent)
        until(lambda: slurm.jobs()[held[0].job] == "PENDING")
        gate.release(0, 1)
        assert second.wait(180) == 0
    assert losses(tmp_path / "out") == local
    again = gate.starts()[2:]
    assert sorted(start.job for start in again) == sorted(start.job for start in held)
    assert all(gate.steps(start) < STEPS for start in again), "they began again from step 0"


@pytest.mark.slow
def test_slurms_own_time_limit_requeues_a_trial(cluster, gate, local, tmp_path):
    gate.hold(0, 1)
    with gate.command(gate.suite(), "--out", tmp_path / "out", *SLURM, "--time-limit", "2") as run:
        until(lambda: len(gate.starts()) == 4, 300)
        gate.release(0, 1)
        assert run.wait(180) == 0
    assert losses(tmp_path / "out") == local
    assert all(gate.steps(start) < STEPS for start in gate.starts())


def test_a_tuned_suite_finishes_after_the_user_logs_out(cluster, gate, tmp_path):
    suite = gate.suite(seeds=[0], tune={"trials": 2})
    with gate.command(suite, "--out", tmp_path / "out", *SLURM) as run:
        until(lambda: "if you log out" in run.said())
        run.send_signal(signal.SIGHUP)
        assert run.wait(60) == -signal.SIGHUP
    until(lambda: not slurm.jobs(), 300)
    assert (tmp_path / "out" / "report.html").is_file()
    starts = gate.starts()
    assert len(starts) == 3
    assert all(start.job != "none" for start in starts)

    table = optlab.run(suite, tmp_path / "local", device="cpu", progress=False)
    assert losses(tmp_path / "out") == losses(tmp_path / "local")
    assert optlab.load(tmp_path / "out").lr.tolist() == table.lr.tolist()


@pytest.mark.slow
def test_a_notebooks_objects_reach_the_jobs(cluster, gate):
    names = run_cell()
    suite = {"workload": names["built"], "matrix": {"optimizer": names["Sign"]}}
    overrides = ["train.steps=4", "train.batch_size=4"]
    rows = optlab.run(suite, overrides=overrides, launcher="slurm", device="cpu", progress=False)
    assert list(rows.status) == ["ok"]


def test_slurms_refusal_is_passed_on(cluster, gate):
    with pytest.raises(optlab.InputError, match=r"Slurm refused the job.*invalid partition"):
        optlab.run(gate.suite(), launcher="slurm", partition="absent", progress=False)


def test_the_compute_node_is_asked_for_the_device(cluster, gate):
    status, _, said = command("run", gate.suite(), "--launcher", "slurm", "--device", "cuda:99")
    assert status == 2
    assert "did not describe its node: --device cuda:99" in said


@pytest.mark.parametrize("target", ["mine.py:make", "mine:make"])
@pytest.mark.parametrize("edited", ["mine.py", "helper.py"])
def test_a_queued_trial_notices_what_has_changed(tmp_path, target, edited):
    (tmp_path / "mine.py").write_text("import helper\ndef make(data): ...\n")
    (tmp_path / "helper.py").touch()
    (tmp_path / "data.txt").touch()
    (tmp_path / "suite.yaml").write_text(f"workload: {{target: '{target}', data: data.txt}}")
    host = Host("cpu", packages={"torch": "2.12"})
    [cell] = expand(load_suite(tmp_path / "suite.yaml"), host)
    (tmp_path / "data.txt").write_text("its result records the data that it read")
    assert drift(cell, host) is None
    assert "torch went from 2.12 to 2.13" in drift(cell, replace(host, packages={"torch": "2.13"}))
    with (tmp_path / edited).open("a") as file:
        file.write("width = 2\n")
    assert "changed" in drift(cell, host)


def test_missing_submitit_gives_the_remedy(gate, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "submitit" else find(n))
    with pytest.raises(optlab.InputError, match=r"pip install 'torch-optlab\[slurm\]'"):
        Cluster(gate.folder, "optlab-suite", Resources()).check()


def test_a_folder_that_slurm_would_misread_is_refused(daemons, tmp_path):
    cluster = Cluster(tmp_path / "slurm", "optlab-suite", Resources())
    cluster.check()
    for name in ("100%j", "two\nlines"):
        with pytest.raises(optlab.InputError, match="--out"):
            replace(cluster, folder=tmp_path / name / "slurm").check()


@pytest.mark.parametrize(
    ("text", "minutes"),
    [(90, 90), ("1.5h", 90), ("2d", 2880), ("10:30", 11), ("04:00:00", 240), ("1-2:03", 1563)],
)
def test_time_limits(text, minutes):
    assert Resources.parse(time_limit=text).minutes == minutes


def test_resources_become_sbatch_options():
    given = {"gpus": "a100:2", "cpus": 8, "memory": "32gb", "account": "lab"}
    assert Resources.parse(**given, sbatch=["--exclusive", "qos=a=b"]).flags == {
        "gres": "gpu:a100:2",
        "cpus-per-task": "8",
        "mem": "32G",
        "account": "lab",
        "exclusive": True,
        "qos": "a=b",
    }


@pytest.mark.parametrize(
    "given",
    [
        {"partition": "a\ntouch made"},
        {"gpus": -1},
        {"time_limit": "soon"},
        {"time_limit": 0},
        {"cpus": 0},
        {"memory": "lots"},
        {"sbatch": ["comment=a\ntouch made"]},
        {"sbatch": ["output=elsewhere"]},
        {"sbatch": ["a b=c"]},
    ],
)
def test_bad_resources_are_named(given):
    [name] = given
    with pytest.raises(optlab.InputError, match=f"^--{name.replace('_', '-')}"):
        Resources.parse(**given)


def test_slurm_options_need_the_launcher(gate):
    status, _, said = command("run", gate.suite(), "--partition", "main")
    assert (status, said) == (2, "error: --partition: needs --launcher slurm\n")
