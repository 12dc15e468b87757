import json

import pytest
from support.command import optlab
from support.results import cell, result, rows, write

from optlab.launch.launcher import Listener
from optlab.launch.suite_run import run_suite


def run_sleeper(folder, seconds, **more):
    suite = {
        "workload": {"target": "support.sleeper:make", "seconds": seconds},
        "train": {"steps": 19, "untimed_steps": 3, "batch_size": 4, "eval_every": 2},
    }
    run_suite(suite | more, [], out=folder, device="cpu", retry=False, listener=Listener())
    return folder


def test_real_runs_a_planted_slowdown_fails_and_a_rerun_passes(tmp_path):
    # The step is long, so that a busy machine's delays stay small beside it.
    old, rerun = run_sleeper(tmp_path / "old", 0.2), run_sleeper(tmp_path / "rerun", 0.2)
    status, out, _ = optlab("compare", old, rerun)
    assert (status, "Passed" in out) == (0, True), out
    status, out, _ = optlab("compare", old, run_sleeper(tmp_path / "slow", 0.24))
    assert (status, "slower" in out) == (1, True), out
    assert "workload.seconds: 0.2 -> 0.24" in out


def test_a_real_cell_entered_twice_is_a_tie(tmp_path):
    run_sleeper(tmp_path, 0.03, seeds=[0, 1], matrix={"optimizer": ["adamw", "adamw"]})
    first, twin = rows(tmp_path).values()
    assert first["cell"] != twin["cell"]
    assert (twin["loss_vs_baseline"], twin["loss_gap"]) == ("tie", 0)
    assert twin["speed_vs_baseline"] == "tie"


@pytest.fixture
def folders(tmp_path):
    slow = write(tmp_path / "new", [result(cell(), seconds=0.012)])
    return write(tmp_path / "old", [result(cell())]), slow


def test_the_threshold_is_the_users(folders):
    assert optlab("compare", *folders, "--max-slowdown", "25%")[0] == 0
    status, out, _ = optlab("compare", *folders, "--format", "json")
    [only] = json.loads(out)["cells"]
    assert (status, only["checks"]["step_seconds"]["change"]) == (1, pytest.approx(0.2))


@pytest.mark.parametrize("option", ["--max-slowdown", "--max-memory-growth", "--max-loss-increase"])
def test_a_bad_threshold_is_status_2(folders, option):
    status, _, err = optlab("compare", *folders, f"{option}=-1")
    assert (status, option in err) == (2, True)


def test_a_gate_with_nothing_to_compare_does_not_pass(folders, tmp_path):
    other = write(tmp_path / "other", [result(cell("unrelated"))])
    status, _, err = optlab("compare", folders[0], other)
    assert (status, "nothing to compare" in " ".join(err.split())) == (2, True)
