"""Trials of a notebook's objects, in workers' processes."""

import json
import pickle
import warnings

import pandas as pd
import pytest
from support.cells import CELL, run_cell
from support.command import optlab as command

import optlab
from optlab.config.live_code import with_saved_objects
from optlab.config.suite import load_suite
from optlab.launch.estimate import estimate_cells, target_host
from optlab.launch.launcher import Listener
from optlab.launch.local import LocalLauncher
from optlab.plan.cells import expand, trials_of
from optlab.schema.result import Provenance
from optlab.store import ResultFolder

pytestmark = pytest.mark.slow

TRAIN = {"steps": 4, "batch_size": 4, "eval_samples": 8}


class Heard(Listener):
    def __init__(self):
        self.trials, self.warnings = [], []
        self.started, self.warn = self.trials.append, self.warnings.append


@pytest.fixture
def cells(tmp_path, monkeypatch, host):
    monkeypatch.chdir(tmp_path)

    def make(workload, host=host, train=None, **axes):
        suite = {"workload": workload, "train": TRAIN | (train or {}), "matrix": axes}
        return expand(load_suite(with_saved_objects(suite, tmp_path / "objects")), host)

    return make


@pytest.fixture
def run(cells, tmp_path, workers, host):
    def complete(workload, seeds=(0,), **keys):
        common = (ResultFolder(tmp_path / "out"), host, Provenance(optlab="0"), heard := Heard())
        launcher = LocalLauncher(*common, False, workers, "cpu")
        return launcher.complete(trials_of(cells(workload, **keys), list(seeds))), heard

    return complete


def test_it_trains_as_the_same_code_in_a_file_does(run, tmp_path):
    (tmp_path / "model.py").write_text(CELL)
    names = run_cell()
    [from_file], _ = run("model.py:make", optimizer="model.py:Sign")
    [live], heard = run(names["make"], optimizer=names["Sign"], train={"workers": 1})
    assert (live.status, heard.warnings) == ("ok", [])
    assert live.losses == from_file.losses
    assert not any("same weights" in note for note in live.notes)


def test_a_file_that_it_reads_reruns_it(run, tmp_path):
    names = run_cell(CELL + "def read(): return make(float(path.read_text()))")
    names["path"] = tmp_path / "shift.txt"
    for text, trials in (("1", 1), ("1", 0), ("20", 1)):
        names["path"].write_text(text)
        [result], heard = run(names["read"])
        assert (result.status, len(heard.trials)) == ("ok", trials)


def test_a_mistake_starts_one_trial_and_is_told_once(run):
    make = run_cell(CELL.replace("batch.y)", "batch.z)"))["make"]
    results, heard = run(make, seeds=[0, 1], optimizer=["adamw", "sgd"])
    assert [result.status for result in results] == ["crashed"] * 4
    assert len(heard.trials) == len(heard.warnings) == 1
    assert "no attribute 'z' (in loss, at `return ((model(batch.x) - batch.z)" in heard.warnings[0]
    assert run(make, seeds=[0, 1], optimizer=["adamw", "sgd"])[1].trials == []


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_built_model_is_estimated_as_its_function_is(cells, workers, device):
    names = run_cell(CELL.replace("width: int = 8", "width: int = 70_000"))
    host = target_host(workers, device, None, 10**9)
    rows = estimate_cells(workers, cells([names["make"], names["built"]], host), host)
    keys = ("basis", "parameters", "peak_bytes", "needed_bytes", "max_batch_size")
    from_function, built = ({key: row[key] for key in keys} for row in rows)
    assert built == from_function
    assert (built["basis"], built["parameters"]) == ("traced", 6 * 70_000 + 1)


def test_it_compiles_and_runs_on_two_ranks(run):
    make = run_cell()["make"]
    [plain, compiled], _ = run(make, compile=["eager", "aot_eager"])
    [shared], _ = run(make, train={"batch_size": 2}, parallel={"name": "ddp", "ranks": 2})
    for result in (compiled, shared):
        assert (result.status, result.reason) == ("ok", None)
        assert result.losses == pytest.approx(plain.losses, rel=1e-5)


def test_results_on_two_devices_are_plain_and_are_read_without_their_objects(tmp_path):
    names = run_cell()
    optimizer = {"target": names["Sign"], "label": "<b>$x$"}
    suite = {"workload": names["make"], "train": TRAIN, "matrix": {"optimizer": optimizer}}
    rows = optlab.run(suite | {"seeds": [0, 1]}, tmp_path, devices="cpu,cpu", progress=False)
    assert type(rows) is pd.DataFrame
    assert list(rows.status) == ["ok"]
    assert "<b>" not in rows._repr_mimebundle_()["text/html"]
    for path in (tmp_path / "objects").iterdir():
        path.write_bytes(b"")
    with warnings.catch_warnings(action="error"):
        pd.testing.assert_frame_equal(optlab.load(tmp_path), pickle.loads(pickle.dumps(rows)))
    status, text, _ = command("recommend", tmp_path, "--format", "json")
    assert status == 0
    assert ":Sign" in json.dumps(json.loads(text))
    rows["mine"] = 1
    assert rows._repr_mimebundle_() is None
