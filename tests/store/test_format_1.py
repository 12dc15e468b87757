"""Files that the first release wrote. Every later release must pass these tests as they are."""

import json
import shutil
from pathlib import Path
from statistics import mean

import pytest
import torch
from support import saved_states
from support.command import optlab
from support.results import read, write
from support.saved_states import CASES, ENDS_AFTER, LATER_CASES, SAVED_AFTER
from support.trials import host

from optlab import optim
from optlab.analysis.gate import Limits, compare
from optlab.config.suite import load_suite
from optlab.plan.cells import expand
from optlab.schema.result import Result
from optlab.schema.trial import Trial
from optlab.store import ResultFolder
from optlab.store.formats import read_stored
from optlab.worker.process.outcome import run_trial
from optlab.worker.process.recorder import TrialContext

KEPT = Path(__file__).parents[1] / "fixtures" / "format-1"
EVERY_CASE = CASES | LATER_CASES
RESULTS = KEPT / "results"


def raw(part):
    return {path.stem: json.loads(path.read_text()) for path in (RESULTS / part).iterdir()}


def test_the_folder_opens_whole():
    folder, trials = ResultFolder(RESULTS), raw("trials")
    results = {result.trial.id: result for result in folder.results(pytest.fail)}
    assert {id_: (result.status, result.losses) for id_, result in results.items()} == {
        id_: (stored["status"], stored["losses"]) for id_, stored in trials.items()
    }
    runs = folder.runs(pytest.fail)
    assert [run.name for run in runs] == ["tuned", "slow", "failures"]
    assert [load_suite(run.suite).seeds for run in runs] == [[0, 1], [0], [0]]


def test_the_folder_reports_its_statuses_and_tuned_figures(tmp_path):
    status, out, err = optlab("report", RESULTS, "--format", "json")
    assert (status, err) == (0, "")
    rows = json.loads(out)
    assert sorted((x["workload"], x["optimizer"], x["status"]) for x in rows) == [
        ("failing", "prodigy", "inactive"),
        ("failing", "prodigy", "invalid"),
        ("failing", "sgd", "diverged"),
        ("mlp", "adamw", "ok"),
        ("mlp", "adamw", "unavailable"),
        ("mlp", "sgd", "ok"),
        ("slow", "adamw", "timeout"),
    ]
    [tuned] = [run for run in raw("runs").values() if run["name"] == "tuned"]
    assert len(tuned["tunings"]) == 2
    for tuning in tuned["tunings"]:
        wanted = ("mlp", tuning["optimizer"], "ok")
        [row] = [x for x in rows if (x["workload"], x["optimizer"], x["status"]) == wanted]
        losses = [
            stored["val_loss"]
            for stored in raw("trials").values()
            if stored["trial"]["purpose"] == "measure"
            and stored["trial"]["cell"]["label"] == row["label"]
            and stored["trial"]["cell"]["workload"]["label"] == "mlp"
        ]
        assert len(losses) == 2
        assert (row["lr"], row["val_loss"]) == pytest.approx((tuning["best"]["lr"], mean(losses)))
    assert optlab("report", RESULTS, "-o", tmp_path / "report.html")[0] == 0
    assert "diverged" in (tmp_path / "report.html").read_text()


def test_the_folder_gives_code_that_trains():
    status, code, _ = optlab("recommend", RESULTS, "--workload", "mlp", "--format", "python")
    assert status == 0
    assert "NOT INCLUDED" not in code
    exec(code, names := {})
    torch.manual_seed(0)
    trainer = names["Trainer"](torch.nn.Linear(2, 1), lambda model, x: model(x).square().mean())
    losses = [float(trainer.step(torch.ones(1, 2))) for _ in range(names["STEPS"])]
    assert (len(losses), min(losses) < losses[0]) == (9, True)


def test_the_folder_compares_with_a_new_run_of_its_own_record(tmp_path):
    [record] = RESULTS.glob("runs/tuned-*.json")
    suite = load_suite(record)
    first = expand(suite, host())[0]
    [tuning] = [x for x in raw("runs")[record.stem]["tunings"] if x["optimizer"] == "adamw"]
    optimizer = first.choices["optimizer"].with_options(**tuning["best"])
    cell = first.replace(choices=first.choices | {"optimizer": optimizer})
    trials = [Trial(cell=cell, seed=seed) for seed in suite.seeds]
    write(tmp_path, [run_trial(TrialContext(x, host(), torch.device("cpu"))) for x in trials])
    [match] = compare(read(RESULTS), read(tmp_path), Limits()).matches
    loss = match.checks["val_loss"]
    assert (match.label, loss.new) == ("mlp: adamw / fp32", pytest.approx(loss.old, rel=1e-4))


def test_the_checkpoint_resumes(tmp_path):
    folder = shutil.copytree(KEPT / "stopped", tmp_path / "stopped")
    [checkpoint] = folder.glob("checkpoints/*/*.pt")
    assert torch.load(checkpoint, weights_only=True)["optlab_checkpoint"] == 1
    unbroken = read_stored(folder / "unbroken.json", Result)
    resumed = run_trial(TrialContext(unbroken.trial, host(), torch.device("cpu"), folder=folder))
    assert (resumed.status, resumed.details["resumed_at"]) == ("ok", [5])
    assert resumed.losses == pytest.approx(unbroken.losses, rel=1e-4)
    assert resumed.val_loss == pytest.approx(unbroken.val_loss, rel=1e-4)


def go_on(name, with_state):
    """How far from the recorded weights it ends, as a share of their move, and its loss scale."""
    folder = (KEPT if name in CASES else KEPT.with_name("format-2")) / "states"
    saved, case = torch.load(folder / f"{name}.pt", weights_only=True), EVERY_CASE[name]
    model, optimizer = saved_states.build(case)
    model.load_state_dict(saved["model"])
    if with_state:
        optimizer.load_state_dict(saved["optimizer"])
    before = saved_states.weights(model, case)
    saved_states.train(model, optimizer, case, range(SAVED_AFTER, ENDS_AFTER))
    missed = saved_states.weights(model, case) - before - saved["moved"]
    same_scale = saved_states.loss_scale(optimizer) == saved["loss_scale"]
    return float(missed.norm() / saved["moved"].norm()), same_scale


@pytest.mark.parametrize("name", EVERY_CASE)
def test_a_saved_state_goes_on_to_the_recorded_weights(name):
    missed, same_scale = go_on(name, with_state=True)
    assert missed < EVERY_CASE[name].tolerance
    assert same_scale
    assert go_on(name, with_state=False)[0] > 3 * EVERY_CASE[name].tolerance


def test_every_kept_state_is_tried_and_every_optimizer_has_one():
    assert {path.stem for path in (KEPT / "states").iterdir()} == set(CASES)
    exported = [getattr(optim, name) for name in optim.__all__]
    ours = {x for x in exported if isinstance(x, type) and issubclass(x, torch.optim.Optimizer)}
    assert ours <= {type(saved_states.build(case)[1]) for case in EVERY_CASE.values()}
