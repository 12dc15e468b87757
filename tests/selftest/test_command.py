"""`optlab selftest` with real workers, on checks of the tests' choosing."""

import getpass
import os
import platform
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
from support.command import optlab
from support.fused import require_backend

from optlab.catalog.host import Host
from optlab.launch.launcher import Listener
from optlab.launch.selftest import checks, machine, session
from optlab.launch.workers import Workers
from optlab.plan.selftest import JobCheck, plan_checks
from optlab.report.selftest import render_page
from optlab.schema.selftest import CheckOutcome


@pytest.fixture(scope="module")
def workers():
    with Workers() as shared:
        yield shared


@pytest.fixture
def selftest(workers, tmp_path, monkeypatch):
    """Runs the given checks, and the real ones of the given titles. Returns status and results."""
    workers.stopped = False
    monkeypatch.setattr(session, "Workers", lambda environment: nullcontext(workers))

    def run(*wanted, minutes=30):
        def planned(host):
            real = {check.title: check for check in plan_checks(host)}
            return [real[each] if isinstance(each, str) else each(real) for each in wanted]

        monkeypatch.setattr(session, "plan_checks", planned)
        status = optlab("selftest", "--device", "cpu", "--minutes", minutes, "--out", tmp_path)[0]
        run.page = (tmp_path / "selftest.md").read_text()
        rows = [line.split(" | ") for line in run.page.splitlines() if line.startswith("| ")]
        return status, [row[1] for row in rows[2:]]

    return run


def job(function, *arguments, **fields):
    name = " ".join([function, *(Path(each).name for each in map(str, arguments))])
    target, arguments = f"support.broken:{function}", tuple(map(str, arguments))
    return lambda _: JobCheck(section="t", name=name, target=target, arguments=arguments, **fields)


def with_fault(title, fault):
    return lambda real: job("check_with", fault, real[title].target, *real[title].arguments)(real)


@pytest.mark.parametrize(
    ("title", "fault"),
    [
        ("kernels: compact-adamw", "a step 1% too long"),
        ("meters: clock", "a clock 20% fast"),
        ("meters: memory", "a meter that counts pauses"),
    ],
)
def test_it_exits_1_with_a_broken_part(selftest, title, fault):
    require_backend("cpu")
    assert selftest(title) == (0, ["passed"])
    assert selftest(title, with_fault(title, fault)) == (1, ["passed", "failed"])


def test_trials_and_estimates_can_pass_and_fail(selftest, monkeypatch):
    def changed(title, name, change):
        return lambda real: replace(real[title], name=name, cell=change(real[title].cell))

    def optimizer(**options):
        return lambda cell: cell.replace(
            choices=cell.choices | {"optimizer": cell.choices["optimizer"].with_options(**options)}
        )

    found = selftest(
        "optimizer: adamw",
        "checkpointing: recompute",
        "estimate: adamw",
        "estimate: chunked",
        "precision: tf32",
        changed("optimizer: adamw", "frozen", optimizer(lr=0.0)),
        changed("checkpointing: recompute", "other loss", optimizer(lr=1e-5)),
    )
    assert found == (1, ["passed"] * 3 + ["not run", "skipped", "failed", "failed"]), selftest.page
    assert "inactive: " in selftest.page
    assert "should not change the loss" in selftest.page

    row = {"peak_bytes": 10**9, "memory_reason": None}
    monkeypatch.setattr(checks, "estimate_cells", lambda *_, **__: [row])
    assert selftest("estimate: adamw", "estimate: recompute") == (1, ["passed", "failed"])


def test_a_crash_or_a_hang_fails_alone(selftest, tmp_path):
    (tmp_path / "a.hang").touch()
    hang = job("note", tmp_path / "a", limit_seconds=0.2)
    found = selftest(job("crash"), hang, job("absent"), job("note", tmp_path / "b"))
    assert found == (1, ["failed", "failed", "failed", "passed"])
    assert "SIGSEGV" in selftest.page
    assert "had not ended" in selftest.page


@pytest.mark.slow
def test_a_check_that_ends_the_server_fails_alone(selftest, tmp_path):
    assert selftest(job("kill_server"), job("note", tmp_path / "b")) == (1, ["failed", "passed"])


def test_it_resumes_until_the_code_or_the_machine_changes(selftest, tmp_path, monkeypatch):
    def runs():
        return [len((tmp_path / name).read_text()) for name in "ab"]

    both = job("note", tmp_path / "a"), job("note", tmp_path / "b")
    (tmp_path / "b.fail").touch()
    assert selftest(*both) == (1, ["passed", "failed"])
    (tmp_path / "b.fail").unlink()
    assert (selftest(*both), runs()) == ((0, ["passed", "passed"]), [1, 2])
    for stored in tmp_path.glob("*/checks/*-a.json"):
        stored.write_text("{")
    assert (selftest(*both)[0], runs()) == (0, [2, 2])
    changes = [
        lambda: monkeypatch.setattr(session, "code_digest", lambda: "edited"),
        lambda: monkeypatch.setattr(machine, "nvidia_driver", lambda: "1.2"),
        lambda: monkeypatch.setattr(platform, "node", lambda: "another"),
        lambda: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7"),
    ]
    for count, change in enumerate(changes, 3):
        change()
        assert (selftest(*both)[0], runs()) == (0, [count, count])


@pytest.mark.parametrize("name", ["worker/estimate/trace.py", "rules.h", "kernels.so"])
def test_any_code_counts(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("1")
    before = machine.code_digest(tmp_path)
    (tmp_path / name).write_text("2")
    assert machine.code_digest(tmp_path) != before


def test_a_slow_check_gives_way_and_the_deadline_passes_nothing(selftest, tmp_path, monkeypatch):
    slow, quick = tmp_path / "slow", tmp_path / "quick"
    Path(f"{slow}.hang").touch()
    slow.touch()

    class Deadline(threading.Timer):
        """It falls when the slow check has its second turn."""

        def run(self):
            while not self.finished.is_set():
                if quick.exists() and slow.stat().st_mtime > quick.stat().st_mtime:
                    return self.function(*self.args)
                time.sleep(0.05)

    monkeypatch.setattr(threading, "Timer", Deadline)
    found = selftest(job("note", slow), job("note", quick), minutes="9s")
    assert found == (0, ["not run", "passed"])
    assert "**Incomplete: 1 passed, 1 not run.**" in selftest.page


def test_an_interrupt_in_a_trial_keeps_the_page(selftest, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Listener, "started", interrupt)
    assert selftest("meters: memory", "optimizer: adamw") == (130, ["passed", "not run"])


def test_the_time_is_kept_before_torch_has_loaded_and_the_parent_needs_no_torch(tmp_path):
    done = without("torch", "selftest", "--minutes", "0.001", "--out", tmp_path)
    assert (done.returncode, done.stdout.split()[0]) == (1, "Incomplete:"), done.stderr
    assert "passed" not in (tmp_path / "selftest.md").read_text()


def without(module, *arguments):
    """The command, where that module, pytest and the chart libraries cannot be imported."""
    absent = dict.fromkeys([module, "pytest", "altair", "vl_convert", "jinja2"])
    code = f"import sys; sys.modules.update({absent}); import optlab.report.search, optlab.__main__"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_run_ends_well_without_the_chart_libraries(tmp_path):
    suite, out = tmp_path / "suite.yaml", tmp_path / "out"
    suite.write_text("{workload: {name: mlp, size: tiny}, train: {steps: 8}, seeds: [0]}")
    out.mkdir()
    (out / "report.html").write_text("of an earlier run")
    done = without("torch", "run", suite, "--device", "cpu", "--out", out)
    assert (done.returncode, "adamw" in done.stdout) == (0, True), done.stderr
    assert "No HTML report was written" in done.stderr
    assert "Report:" not in done.stderr
    assert not (out / "report.html").exists()


def test_the_page_names_no_user_host_or_home(monkeypatch):
    monkeypatch.setenv("HOME", "/data/people/a.smith")
    monkeypatch.setattr(getpass, "getuser", lambda: "asmith")
    monkeypatch.setattr(platform, "node", lambda: "gpu07.lab.example")
    text = (
        "/data/people/a.smith/x.py /tmp/torchinductor_asmith/y GPU07:12 gpu07.lab.example "
        f"[192.0.2.7]:80 {os.getcwd()}/z {sys.prefix}/lib | <b>\n```"
    )
    failure = CheckOutcome(status="failed", detail=text, log=text)
    page = render_page(session.Findings("0", Host("cpu"), [(job("crash")(None), failure)]))
    for private in ("smith", "people", "gpu07", "example", "192.0", os.getcwd(), sys.prefix):
        assert private.lower() not in page.lower()
    assert "    ~/x.py /tmp/torchinductor_USER/y HOST:12" in page
    assert r"\| \<b\>" in page


@pytest.mark.parametrize("minutes", ["0", "-1", "soon", "nan"])
def test_bad_minutes_are_refused(minutes):
    status, _, error = optlab("selftest", "--minutes", minutes)
    assert (status, error.startswith("error: --minutes")) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_whole_self_test_passes(tmp_path, device):
    status, said, _ = optlab("selftest", "--device", device, "--minutes", 30, "--out", tmp_path)
    assert (status, said.split()[0]) == (0, "Passed:"), (tmp_path / "selftest.md").read_text()
