import errno
import fcntl
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.spreading import Gate, losses, results, until

from optlab.catalog.host import Host
from optlab.config.suite import load_suite
from optlab.launch.launcher import Listener
from optlab.launch.local import LocalLauncher
from optlab.launch.workers import Workers
from optlab.plan.cells import expand, trials_of
from optlab.schema.result import Provenance, Result
from optlab.store import ResultFolder


class Pretending(LocalLauncher):
    def _run(self, trial, workers, device):
        return self.store(Result(trial=trial, status="ok", reason="ours"))


def pretending(folder, retry=False):
    common = (folder, Host("cpu"), Provenance(optlab="0"), Listener(), retry)
    return Pretending(*common, Workers(), "cpu")


@pytest.fixture
def trials():
    return trials_of(expand(load_suite({"workload": "mlp"}), Host("cpu")), [0, 1])


@pytest.mark.parametrize(
    ("theirs", "retry", "taken"),
    [
        ({"status": "ok"}, False, "theirs"),
        ({"status": "diverged"}, True, "theirs"),
        ({"status": "crashed", "stopped_from_outside": True}, False, "ours"),
    ],
)
def test_a_held_trial_is_waited_for_last_and_looked_at_again(
    tmp_path, trials, theirs, retry, taken
):
    folder = ResultFolder(tmp_path)
    if retry:
        folder.write_result(Result(trial=trials[0], status="oom", reason="earlier"))
    with ThreadPoolExecutor() as pool, folder.claim(trials[0].id, pytest.fail) as held:
        assert held
        run = pool.submit(pretending(folder, retry).complete, trials)
        until(folder.result_path(trials[1]).exists, 30)
        assert not run.done()
        folder.write_result(Result(trial=trials[0], reason="theirs", **theirs))
    assert [result.reason for result in run.result()] == [taken, "ours"]


def test_a_refusal_does_not_replace_a_trial_that_is_running_or_has_run(tmp_path, trials):
    folder, refusal = ResultFolder(tmp_path), Result(trial=trials[0], status="unavailable")
    with folder.claim(trials[0].id, pytest.fail):
        pretending(folder).refuse(refusal)
        assert not results(tmp_path)
        folder.write_result(Result(trial=trials[0], status="diverged"))
    assert pretending(folder).refuse(refusal).status == "diverged"


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_gets_a_warning(tmp_path, trials, monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.warns(UserWarning, match="has no locks"):
        assert len(pretending(ResultFolder(tmp_path)).complete(trials)) == 2


def test_two_runs_divide_a_folder_and_a_killed_run_does_not_block(tmp_path, monkeypatch):
    gate, out = Gate(tmp_path, monkeypatch), tmp_path / "out"
    arguments = (gate.suite(seeds=[0, 1, 2, 3]), "--out", out, "--device", "cpu")
    gate.hold(0)
    with gate.command(*arguments) as first, gate.command(*arguments) as second:
        gate.held(0)
        until(lambda: len(results(out)) == 3)
        assert sorted(start.seed for start in gate.starts()) == [0, 1, 2, 3]
        assert (first.poll(), second.poll()) == (None, None)
        until(lambda: "[3/" in first.said() + second.said())
        holder, other = (second, first) if "[3/" in first.said() else (first, second)
        holder.kill()
        until(lambda: len(gate.starts()) == 5)
        gate.release(0)
        assert other.wait(120) == 0
    assert len(losses(out)) == 4
    assert sorted(start.seed for start in gate.starts()) == [0, 0, 1, 2, 3]
