"""A stored result is not reused once the thread count or optlab's own source has changed."""

import shutil
from pathlib import Path

import pytest

import optlab
from optlab.catalog.host import Host
from optlab.config.suite import load_suite
from optlab.data.inputs import source_digest
from optlab.launch.launcher import Launcher, Listener
from optlab.plan.cells import expand, trials_of
from optlab.schema.result import Provenance, Result
from optlab.store import ResultFolder


class Storing(Launcher):
    def launch(self, trials):
        self.ran = len(trials)
        return [self.store(Result(trial=trial, status="ok")) for trial in trials]


def runs(folder, threads=2, source="a", device="cpu", fixed=None):
    host = Host(device, threads=threads)
    origin = Provenance(optlab="0.1.0", source=source)
    launcher = Storing(ResultFolder(folder), host, origin, Listener(), False)
    suite = load_suite({"workload": "mlp", "train": {"threads": fixed}})
    launcher.complete(trials_of(expand(suite, host), [0]))
    return launcher.ran


def test_another_thread_count_reruns_unless_it_decides_nothing(tmp_path):
    assert [runs(tmp_path, threads) for threads in (2, 2, 4, 4)] == [1, 0, 1, 0]
    assert [runs(tmp_path, threads, device="cuda") for threads in (2, 4)] == [1, 0]
    assert [runs(tmp_path, threads, fixed=1) for threads in (2, 4)] == [1, 0]


def test_other_source_reruns_and_unknown_source_is_reused_with_a_warning(tmp_path):
    assert [runs(tmp_path / "new", source=source) for source in "aabb"] == [1, 0, 1, 0]
    runs(tmp_path / "released", source=None)
    with pytest.warns(UserWarning, match="did not record its source"):
        assert runs(tmp_path / "released") == 0


def test_only_code_that_runs_in_a_trial_counts_as_source(tmp_path):
    package = Path(optlab.__file__).parent
    copy = shutil.copytree(package, tmp_path / "optlab", ignore=shutil.ignore_patterns("*.pyc"))
    digest = source_digest.__wrapped__
    assert digest(copy) == digest(package)
    for name, counts in [
        ("report/html.py", False),
        ("worker/train/step.py", True),
        ("workloads/gpt.py", True),
        ("optim/fused/cpu/rules.h", True),
    ]:
        before = digest(copy)
        (copy / name).write_bytes((copy / name).read_bytes() + b"\n")
        assert (digest(copy) != before) == counts, name


def test_a_release_of_optlab_keeps_a_trials_id_and_one_of_torch_does_not():
    def id_with(**versions):
        host = Host("cpu", packages={"torch": "2.13.0", "torch-optlab": "0.1.0"} | versions)
        [cell] = expand(load_suite({"workload": "mlp"}), host)
        return cell.id

    assert id_with(**{"torch-optlab": "0.2.0"}) == id_with() != id_with(torch="2.14.0")
