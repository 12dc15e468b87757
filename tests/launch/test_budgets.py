"""Training settings as axes, and budgets of samples, epochs and seconds."""

import pytest
from support import timed
from support.planted_speeds import WORKLOAD, InProcess
from support.results import read
from torch import nn

from optlab.config.suite import load_suite
from optlab.errors import InputError
from optlab.launch.suite_run import complete_suite
from optlab.plan.budget import on_grid
from optlab.workloads.reference import build


@pytest.fixture
def run(tmp_path):
    (tmp_path / "line.py").write_text(WORKLOAD)

    def run(*overrides, workload=None, **suite):
        workload = {"target": f"{tmp_path}/line.py:make", **(workload or {})}
        launcher = InProcess.at(tmp_path / "out")
        complete_suite(load_suite({"workload": workload, **suite}, overrides), launcher)
        return launcher.ran, read(tmp_path / "out").groups

    run.planted = lambda **options: {"target": f"{tmp_path}/line.py:Planted", **options}
    return run


def column(group, key):
    return [entry.row[key] for entry in group.entries]


def test_batch_sizes_share_one_table_under_a_budget_of_samples(run):
    matrix = {"optimizer": {"name": "sgd", "lr": 0.01, "momentum": 0}, "batch_size": [8, 32]}
    _, [group] = run(matrix=matrix, train={"samples": 640}, seeds=[0, 1, 2, 3, 4, 5])
    assert column(group, "label") == ["sgd / batch_size=8", "sgd / batch_size=32"]
    assert (column(group, "batch_size"), column(group, "steps")) == ([8, 32], [80, 20])
    # At one lr, a quarter of the updates leaves SGD behind.
    assert column(group, "loss_vs_baseline") == ["baseline", "worse"]
    assert group.entries[1].row["loss_gap_low"] > 0
    assert "640 samples" in group.title
    assert not any("amount of data" in each for each in group.warnings)


@pytest.mark.parametrize(
    ("matrix", "sizes"),
    [
        ({"batch_size": [8, 32]}, "8 for batch_size=8; 32 for batch_size=32"),
        ({"steps": [10, 20]}, "160 for steps=10; 320 for steps=20"),
    ],
)
def test_the_report_says_when_cells_see_different_amounts_of_data(run, matrix, sizes):
    _, [group] = run(matrix=matrix, train={"steps": 10})
    assert sum(sizes in each for each in group.warnings) == 1


def test_a_setting_on_an_axis_trains_as_it_does_in_train(run):
    vary = {"clip": [0, 0.1], "schedule": ["cosine", "linear"], "accumulation": [1, 2]}
    _, [group] = run(vary=vary, train={"steps": 10, "schedule": {"warmup": 3}})
    assert len(set(column(group, "val_loss"))) == 4
    ran, _ = run(train={"steps": 10, "schedule": {"name": "linear", "warmup": 3}})
    assert not ran


def test_a_result_that_a_later_run_hides_gets_a_note(run):
    _, [group] = run(train={"steps": 10, "batch_size": 4})
    assert column(group, "notes") == [None]
    _, [group] = run(train={"steps": 10, "batch_size": 16})
    [row] = [entry.row for entry in group.entries]
    assert row["batch_size"] == 16
    assert "train.batch_size=4 (now 16)" in row["notes"]
    assert any("matrix.batch_size" in note for note in group.notes)


def test_each_batch_size_is_tuned_apart_and_splits_of_one_batch_together(run):
    matrix = {"batch_size": [4, 8], "accumulation": [1, 2]}
    ran, _ = run(matrix=matrix, train={"samples": 96}, tune={"trials": 3})
    assert sorted({t.cell.samples_per_step for t in ran if t.purpose == "tune"}) == [4, 8, 16]
    assert sum(t.purpose == "tune" for t in ran) == 9


def test_epochs_follow_the_length_of_the_data(run):
    settings = {"matrix": {"batch_size": [10, 50]}, "train": {"epochs": 1.5}}
    ran, [group] = run(workload={"samples": 200}, **settings)
    assert column(group, "steps") == [30, 6]
    assert sum(trial.purpose == "count" for trial in ran) == 1
    assert not run(workload={"samples": 200}, **settings)[0]


def test_epochs_of_a_stream_are_refused(run):
    with pytest.raises(InputError, match=r"train\.epochs: .*no length.*train\.samples"):
        run(workload={"stream": True}, train={"epochs": 1})


def test_an_epoch_of_text_is_as_many_tokens_as_the_text_has(tmp_path):
    (tmp_path / "text.txt").write_text("abcdefghij" * 1000)
    data = build("gpt", size="tiny", context=30, data=tmp_path / "text.txt")
    assert data.train.samples_per_epoch == 8999 // 30


def test_every_cell_trains_for_the_budget_and_a_rerun_trains_nothing(run):
    speeds = [0.031, 0.11, 0.47]
    suite = {
        "matrix": {"optimizer": [run.planted(seconds=s) for s in speeds], "batch_size": [4, 16]},
        "train": {"seconds": 8},
        "workload": {"per_sample": 0.002},
    }
    _, [group] = run(**suite)
    true = [each + 0.002 * size for each in speeds for size in (4, 16)]
    for steps, seconds, reported in zip(
        column(group, "steps"), true, column(group, "train_seconds"), strict=True
    ):
        assert steps * seconds == pytest.approx(8, rel=0.08)
        assert reported == pytest.approx(steps * seconds, rel=1e-3)
    assert not any("budget" in each or "amount of data" in each for each in group.warnings)
    assert not run(**suite)[0]


def test_tuning_at_equal_time_shares_a_calibration_and_runs_whole_schedules(run):
    optimizers = [run.planted(seconds=0.05, lr=0.01), run.planted(seconds=0.2, lr=0.01)]
    tune = {"trials": 5, "options": {"vectors.lr_scale": [1, 2]}}
    suite = {"matrix": {"optimizer": optimizers}, "train": {"seconds": 4}, "tune": tune}
    ran, [group] = run(**suite)
    assert [trial.seed for trial in ran if trial.purpose == "calibrate"] == [0, 0, 1, 1, 2, 2]
    assert {trial.cell.train.steps for trial in ran if trial.purpose == "tune"} == {80, 20}
    assert (column(group, "steps"), column(group, "tuned")) == ([80, 20], [True, True])
    assert not run(**suite)[0]


@pytest.mark.parametrize(("slow_trials", "tune"), [(1, {}), (3, {"tune": {"trials": 4}})])
def test_a_slowdown_while_calibrating_does_not_cost_a_cell_its_steps(
    run, monkeypatch, slow_trials, tune
):
    start = InProcess._run

    def slow_at_first(self, trial):
        with monkeypatch.context() as patch:
            if len(self.ran) < slow_trials:
                patch.setattr(
                    nn.Linear, "forward", lambda m, x: timed.spend(0.1) and x @ m.weight.T
                )
            return start(self, trial)

    monkeypatch.setattr(InProcess, "_run", slow_at_first)
    optimizer = run.planted(seconds=0.1, lr=0.01)
    _, [group] = run(matrix={"optimizer": optimizer}, train={"seconds": 4}, **tune)
    assert column(group, "steps") == [40]


def test_cells_that_differ_in_lr_or_decay_share_their_calibration(run):
    options = [{"lr": 0.1}, {"weight_decay": 0}, {"param_groups": {"vectors": {"weight_decay": 0}}}]
    optimizers = [{"name": "adamw", **each} for each in options]
    settings = {"train": {"seconds": 1}, "workload": {"per_sample": 0.01}}
    ran, _ = run(matrix={"optimizer": optimizers}, **settings)
    assert len({trial.cell.id for trial in ran if trial.purpose == "calibrate"}) == 1


def test_a_cell_that_misses_the_budget_is_flagged(run, monkeypatch):
    launch = InProcess.launch

    def slower_after_calibration(self, trials):
        spend = timed.spend
        if trials and trials[0].purpose == "measure":
            monkeypatch.setattr(nn.Linear, "forward", lambda m, x: spend(0.05) and x @ m.weight.T)
        return launch(self, trials)

    monkeypatch.setattr(InProcess, "launch", slower_after_calibration)
    _, [group] = run(matrix={"optimizer": run.planted(seconds=0.1)}, train={"seconds": 4})
    assert any("Planted (6.00 s of 4.00 s) missed the budget" in each for each in group.warnings)


def test_the_grid_is_coarse_and_close():
    steps = [1.037**power for power in range(70, 400)]
    assert all(on_grid(each) == pytest.approx(each, rel=0.07) for each in steps)
    assert len({on_grid(each) for each in range(1000, 10_000)}) == 21
    assert on_grid(-3) == 1
