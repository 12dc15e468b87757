import json
import math
from collections import Counter
from dataclasses import dataclass, field

import pytest
from support.command import optlab as command
from support.trials import host, trial

import optlab
from optlab.config.suite import load_suite
from optlab.errors import InputError
from optlab.launch.launcher import Launcher, Listener
from optlab.launch.suite_run import complete_suite
from optlab.schema.result import Provenance, Result
from optlab.store import ResultFolder

BEST = {"adamw": 1e-2, "sgd": 0.05, "prodigy": 2.0}


class Warnings(Listener, list):
    def warn(self, message):
        self.append(message)


@dataclass
class Simulated(Launcher):
    """Losses from a formula, in place of training."""

    fault: object = None
    rounds: list = field(default_factory=list)

    def launch(self, trials):
        self.rounds.append(trials)
        return [self.store(Result(trial=one, **self.outcome(one))) for one in trials]

    def outcome(self, one):
        optimizer = one.cell.choices["optimizer"]
        lr = optimizer.options.get("lr", 0.2)
        loss = 2 + math.log10(lr / BEST.get(optimizer.name, 2.0)) ** 2
        loss += abs(optimizer.options.get("weight_decay", 0) - 0.1)
        return (self.fault and self.fault(one)) or {"status": "ok", "lr": lr, "val_loss": loss}

    def ran(self, purpose):
        return [one for trials in self.rounds for one in trials if one.purpose == purpose]


def run(folder, tune=True, fault=None, seeds=(0,), **matrix):
    suite = load_suite({"workload": "gpt", "seeds": seeds, "tune": tune, "matrix": matrix})
    launcher = Simulated(
        ResultFolder(folder), host(), Provenance(optlab="0"), Warnings(), False, fault
    )
    complete_suite(suite, launcher)
    return launcher


def rows(folder):
    return json.loads(command("report", folder, "--format", "json")[1])


def test_every_optimizer_gets_the_same_trials_in_shared_rounds(tmp_path):
    launcher = run(tmp_path, seeds=[0, 10_000], optimizer=list(BEST))
    tuning = launcher.ran("tune")
    assert Counter(one.cell.label for one in tuning) == dict.fromkeys(BEST, 6)
    assert [len(trials) for trials in launcher.rounds[:4]] == [9, 3, 3, 3]
    assert {one.seed for one in tuning}.isdisjoint({0, 10_000})
    assert {row["label"]: (row["lr"], row["tuned"], row["seeds"]) for row in rows(tmp_path)} == {
        name: (pytest.approx(lr, rel=0.01), True, 2) for name, lr in BEST.items()
    }


def test_only_axes_that_change_the_arithmetic_are_tuned_apart(tmp_path):
    launcher = run(
        tmp_path,
        precision=["fp32", "bf16-mixed", "tf32"],
        compile=["aot-eager", "eager"],
        checkpointing=["recompute", "none"],
        update=["after-backward", "in-backward"],
    )
    assert Counter(one.cell.label for one in launcher.ran("tune")) == {"fp32": 6, "bf16-mixed": 6}
    assert {row["lr"] for row in rows(tmp_path) if row["status"] == "ok"} == {0.01}


def test_a_cell_that_runs_out_of_memory_hands_its_tuning_on(tmp_path):
    def fault(one):
        return one.cell.choices["checkpointing"].name == "none" and {"status": "oom"}

    run(tmp_path, fault=fault, checkpointing=["none", "recompute"])
    assert [(row["status"], row["tuned"]) for row in rows(tmp_path)] == [
        ("oom", True),
        ("ok", True),
    ]
    assert rows(tmp_path)[1]["lr"] == 0.01


@pytest.mark.parametrize("status", ["crashed", "diverged"])
def test_an_optimizer_that_always_fails_is_not_called_tuned(tmp_path, status):
    launcher = run(tmp_path, fault=lambda one: {"status": status, "reason": "why"})
    assert [(row["status"], row["tuned"]) for row in rows(tmp_path)] == [(status, False)]
    assert launcher.listener == [f"adamw runs untuned: no tuning trial was ok ({status}: why)."]


def test_an_interrupted_tuning_reports_and_resumes(tmp_path):
    def interrupt(one):
        if one.cell.choices["optimizer"].options["lr"] > 0.02:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, fault=interrupt)
    assert "Not run yet: adamw" in "".join(command("report", tmp_path)[1:])
    assert len(run(tmp_path).ran("tune")) == 3
    assert not any(run(tmp_path).rounds)
    widened = run(tmp_path, seeds=[0, 1])
    assert (len(widened.ran("tune")), len(widened.ran("measure"))) == (0, 1)


def test_a_trial_killed_from_outside_is_no_verdict_on_its_lr(tmp_path):
    def killed(one):
        stopped = one.cell.label == "adamw" and one.cell.choices["optimizer"].options["lr"] > 2e-3
        return stopped and {"status": "crashed", "stopped_from_outside": True}

    launcher = run(tmp_path, fault=killed, optimizer=["adamw", "sgd"])
    assert [one.cell.label for one in launcher.ran("measure")] == ["sgd"]
    assert "Run the suite again" in launcher.listener[0]
    run(tmp_path, optimizer=["adamw", "sgd"])
    assert [row["lr"] for row in rows(tmp_path)] == [0.01, 0.05]


def test_ending_at_an_edge_is_said_in_the_run_and_the_report(tmp_path):
    assert "edge of its range for lr" in run(tmp_path, tune={"trials": 3}).listener[0]
    assert "edge of its range for adamw" in " ".join(command("report", tmp_path)[1].split())


def test_entries_that_end_alike_stay_two_rows_and_twins_tune_once(tmp_path):
    entries = ["adamw", "adamw", {"name": "adamw", "lr": 0.01}]
    assert len(run(tmp_path, optimizer=entries).ran("tune")) <= 12
    assert [row["lr"] for row in rows(tmp_path)] == [0.01] * 3


@pytest.mark.parametrize("has_default", [True, False])
def test_a_users_optimizer_starts_at_its_own_default(tmp_path, has_default):
    def needs_lr(one):
        return "lr" not in one.cell.choices["optimizer"].options and {"status": "crashed"}

    launcher = run(tmp_path, fault=None if has_default else needs_lr, optimizer="torch.optim:SGD")
    (tuning,) = launcher.folder.runs(print)[0].tunings
    assert len(tuning.points) == 6
    assert tuning.points[0][0] == {"lr": 0.2 if has_default else 1e-3}
    assert 1 < rows(tmp_path)[0]["lr"] < 4


def test_further_options_are_tuned_where_an_optimizer_has_them(tmp_path):
    tune = {"options": {"weight_decay": None, "momentum": [0.5, "0.9"]}}
    launcher = run(tmp_path, tune=tune, optimizer=["adamw", "sgd"])
    adamw, sgd = launcher.folder.runs(print)[0].tunings
    assert len(adamw.points) == len(sgd.points) == 11
    assert adamw.best == {"lr": 0.01, "weight_decay": 0.1}
    assert {options["momentum"] for options, _ in sgd.points} == {0.5, 0.9}
    suite = launcher.folder.runs(print)[0].suite
    assert load_suite(suite).resolved() == suite


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("options: [weight_dacay]", "tune.options.weight_dacay: no optimizer .* 'weight_decay'"),
        ("options: {eps: [1e-8, -1]}", "tune.options.eps.1: must be at least 0"),
        ("options: {eps: []}", "needs at least one value"),
        ("options: [betas]", "has no scale to search for adamw"),
        ("{options: [weight_decay], trials: 4}", "tune.trials: must be at least 5"),
        ("seed: 0", "tune.seed: 0 is one of the suite's seeds"),
    ],
)
def test_a_bad_tune_is_refused_with_its_line(tmp_path, text, error):
    (tmp_path / "s.yaml").write_text(f"workload: gpt\ntune:\n  {text}\n")
    with pytest.raises(InputError, match=rf"s\.yaml:3: .*{error}"):
        load_suite(tmp_path / "s.yaml")


def test_a_real_tuned_run_lowers_the_loss_and_draws_its_sensitivity(tmp_path):
    workload, train = {"name": "gpt", "size": "tiny"}, {"steps": 12, "batch_size": 4}
    poor = {"name": "adamw", "lr": 1e-6}
    suite = {"workload": workload, "train": train | {"eval_samples": 16}, "tune": {"trials": 4}}
    optlab.run(suite | {"matrix": {"optimizer": [poor]}}, out=tmp_path / "out")
    (row,) = rows(tmp_path / "out")
    assert row["tuned"]
    assert row["val_loss"] < trial(workload, train, optimizer=poor).val_loss - 0.2
    command("report", tmp_path / "out", "--format", "markdown", "-o", tmp_path / "report.md")
    assert "Sensitivity to lr" in (tmp_path / "report.md").read_text()


@pytest.mark.slow
def test_tuning_from_a_poor_start_matches_a_fine_grid(tmp_path, shakespeare):
    workload = {"name": "gpt", "data": str(shakespeare), "depth": 1, "heads": 4}
    workload |= {"width": 64, "context": 32}
    train = {"steps": 150, "batch_size": 16, "eval_every": 0, "eval_samples": 512}
    optimizers = [{"name": name, "lr": 1e-3} for name in ("adamw", "adafactor")]
    suite = {"workload": workload, "train": train, "matrix": {"optimizer": optimizers}}
    optlab.run(suite | {"tune": True}, out=tmp_path)
    tuned = rows(tmp_path)[1]
    grid = {
        lr: trial(workload, train, optimizer={"name": "adafactor", "lr": lr}).val_loss or math.inf
        for lr in [1e-3, *(10 ** (step / 8) for step in range(-16, 5))]
    }
    print([(row["lr"], row["val_loss"]) for row in rows(tmp_path)], grid)
    assert grid[1e-3] > min(grid.values()) + 0.5
    assert tuned["val_loss"] < min(grid.values()) + 0.05
