import pytest
from support.wrapped_trials import trial, verdict

from optlab.optim import InBackward
from optlab.worker.train.run import Run
from optlab.worker.train.updater import StandardUpdater


def test_it_lowers_the_measured_peak_and_changes_no_loss():
    settings = {"shape": {"width": 128, "depth": 16}, "train": {"steps": 4}}
    after, during = trial(**settings), trial(update="in-backward", **settings)
    assert during.status == "ok", during.reason
    assert during.losses == after.losses
    assert during.memory.state_bytes == after.memory.state_bytes
    assert during.memory.grad_bytes == 4 * 128 * 128
    assert after.memory.peak_bytes - during.memory.peak_bytes > 0.8 * after.memory.grad_bytes


@pytest.mark.parametrize(
    "axes",
    [
        {"precision": "bf16-master"},
        {"precision": "bf16-mixed"},
        {"optimizer": "schedulefree-adamw"},
        {"optimizer": "schedulefree-adamw", "precision": "bf16-master"},
        {"optimizer": {"name": "galore-adamw", "target_modules": ["0.0"], "update_proj_gap": 3}},
    ],
    ids=str,
)
def test_it_gives_the_same_run_as_stepping_afterwards(axes):
    after, during = trial(**axes), trial(update="in-backward", **axes)
    assert during.status == "ok", during.reason
    assert (during.losses, during.val_loss) == (after.losses, after.val_loss)
    assert during.curves["lr"] == after.curves["lr"]
    assert during.memory.state_bytes == after.memory.state_bytes


def test_without_its_hooks_it_is_inactive(monkeypatch):
    monkeypatch.setattr(InBackward, "_attach", lambda optimizer, params: None)
    result = trial(update="in-backward")
    assert (result.status, "at most 4 of 4 at once" in result.reason) == ("inactive", True)


def test_under_another_updater_it_is_inactive(monkeypatch):
    unchangeable = property(lambda run: StandardUpdater, lambda run, updater: None)
    monkeypatch.setattr(Run, "make_updater", unchangeable, raising=False)
    assert trial(update="in-backward").status == "inactive"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"train": {"clip": 1.0}}, "train.clip"),
        ({"train": {"accumulation": 4}}, "train.accumulation"),
        ({"optimizer": "prodigy"}, "needs every gradient"),
        ({"precision": "fp16-master"}, "overflow"),
        ({"precision": {"name": "bf16-master", "flatten": True}}, "flat vectors"),
        ({"compile": "aot-eager"}, "arrive together"),
    ],
)
def test_the_plan_refuses_what_cannot_work(settings, reason):
    found = verdict(update="in-backward", **settings)
    assert (found.status, reason in found.reason) == ("invalid", True)
