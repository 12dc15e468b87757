import shutil
from dataclasses import dataclass, field

import pytest
from support.command import optlab as command
from support.spreading import Gate, losses, results

import optlab
from optlab.catalog.host import Host
from optlab.config.suite import load_suite
from optlab.launch.launcher import Launcher, Listener
from optlab.launch.shards import Shard
from optlab.plan.cells import controls_of, expand, trials_of
from optlab.schema.result import Provenance, Result
from optlab.schema.trial import Trial
from optlab.store import ResultFolder

SUITE = {"workload": "mlp", "seeds": [0, 1, 2], "matrix": {"optimizer": ["adamw", "sgd", "adam"]}}


def trials_on(torch_version):
    suite = load_suite(SUITE)
    return trials_of(expand(suite, Host("cpu", packages={"torch": torch_version})), suite.seeds)


@dataclass
class Pretending(Launcher):
    launched: list = field(default_factory=list)

    def launch(self, trials):
        self.launched += trials
        return [Result(trial=trial, status="ok") for trial in trials]


@pytest.mark.parametrize("count", [1, 2, 3, 4, 9, 12])
def test_shards_partition_the_trials_evenly(count):
    parts = [Shard(index + 1, count).places(trials_on("2.13")) for index in range(count)]
    sizes = list(map(len, parts))
    assert sum(sizes) == len(frozenset().union(*parts)) == 9
    assert max(sizes) - min(sizes) <= 1


def test_machines_with_other_libraries_agree_on_the_partition():
    assert trials_on("2.12")[0].id != trials_on("2.13")[0].id
    assert Shard(2, 4).places(trials_on("2.12")) == Shard(2, 4).places(trials_on("2.13"))


def test_a_shard_has_whole_seeds_their_controls_and_all_of_the_search(tmp_path):
    trials = trials_on("2.13")
    cells = [trial.cell for trial in trials[:3]]
    common = (ResultFolder(tmp_path), Host("cpu"), Provenance(optlab="0"), Listener(), False)
    launcher = Pretending(*common, shard=Shard(2, 3).places(trials))
    assert [result.trial for result in launcher.complete(trials)] == trials[3:6]
    [control] = launcher.complete(controls_of(cells, [0, 1, 2]))
    assert (control.trial.cell, control.trial.seed) == (cells[0], 1)
    search = [Trial(cell=cell, seed=0, purpose="tune") for cell in cells]
    assert [result.trial for result in launcher.complete(search)] == search


@pytest.mark.parametrize("text", ["0/2", "3/2", "1", "1/0", "a/b", "-1/2", ""])
def test_a_bad_shard_is_refused(text):
    status, _, said = command("run", "--shard", text)
    assert status == 2
    assert said.startswith("error: --shard: must be i/n")


def test_an_empty_shard_succeeds(tmp_path, monkeypatch):
    suite = Gate(tmp_path, monkeypatch).suite(seeds=[0])
    status, _, said = command("run", suite, "--shard", "2/2", "--out", tmp_path / "out")
    assert status == 0
    assert "empty" in said
    assert optlab.run(suite, tmp_path / "out", shard="2/2", progress=False).empty


def test_tuned_shards_merge_by_copying_into_a_finished_run(tmp_path, monkeypatch):
    gate = Gate(tmp_path, monkeypatch)
    suite, merged = gate.suite(tune={"trials": 2}), tmp_path / "merged"
    for index in (1, 2):
        out = tmp_path / str(index)
        status, _, said = command(
            "run", suite, "--shard", f"{index}/2", "--out", out, "--device", "cpu"
        )
        assert status == 0
        assert "Every shard needs the whole search" in said
        assert list(results(out)) == [("adamw", index - 1)]
        shutil.copytree(out, merged, dirs_exist_ok=True)
    assert len(losses(merged)) == 2
    [row] = optlab.load(merged).itertuples()
    assert row.val_loss == pytest.approx(sum(loss for _, loss in losses(merged).values()) / 2)
    starts = gate.starts()
    assert command("run", suite, "--out", merged, "--device", "cpu")[0] == 0
    assert gate.starts() == starts
