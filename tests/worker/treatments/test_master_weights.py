import pytest
import torch
from support.wrapped_trials import cell, trial, verdict

from optlab.errors import InputError
from optlab.optim import (
    DynamicLossScaler,
    MasterWeights,
    half_precision,
    master_weights,
    memory_efficient,
)
from optlab.worker.train.run import Run
from optlab.worker.train.updater import StandardUpdater
from optlab.worker.treatments.wrappers import MasterPrecision

FLAT = {"name": "fp16-master", "flatten": True}
# SGD, because Adam would hide a wrong scale.
SGD = {"optimizer": {"name": "sgd", "lr": 0.5}, "train": {"clip": 0.1, "accumulation": 2}}


@pytest.fixture(scope="module")
def fp32():
    return trial(**SGD)


@pytest.mark.parametrize(
    ("precision", "state"), [("bf16-master", 8), ("fp16-master", 8), (FLAT, 8), ("fp16-lean", 4)]
)
def test_it_follows_fp32_in_half_the_weight_bytes(fp32, precision, state):
    result = trial(precision=precision, **SGD)
    assert result.status == "ok", result.reason
    assert result.losses == pytest.approx(fp32.losses, rel=0.01)
    assert result.curves["grad_norm"].values == pytest.approx(
        fp32.curves["grad_norm"].values, rel=0.02
    )
    memory, count = result.memory, 2 * (32 * 32 + 32)
    assert (memory.weight_bytes, memory.grad_bytes) == (2 * count, 2 * count)
    assert memory.state_bytes == state * count


def test_lean_peaks_below_master_weights_by_the_copies_and_their_gradients():
    settings = {"shape": {"width": 128, "depth": 16}, "train": {"steps": 3}}
    master, lean = (trial(precision=p, **settings).memory for p in ("fp16-master", "fp16-lean"))
    assert master.peak_bytes - lean.peak_bytes > 5 * lean.parameters
    assert lean.peak_bytes < 14 * lean.parameters  # 12 at rest; a whole fp32 copy would make 16


@pytest.mark.parametrize("name", ["fp16-master", "fp16-lean"])
def test_skipped_steps_are_reported_and_hold_the_schedule(name):
    result = trial(precision={"name": name, "init_scale": 2**23}, train={"steps": 20})
    skipped = result.figures["skipped_steps"]
    assert result.status == "ok", result.reason
    assert skipped >= 2
    assert result.curves["loss_scale"].values[-1] == 2 ** (23 - skipped)
    assert len(set(result.curves["lr"].values[:3])) == 1 < len(set(result.curves["lr"].values))


def test_the_scale_falling_to_its_minimum_is_divergence():
    result = trial(precision={"name": "fp16-master", "init_scale": 2**30, "min_loss_scale": 2**28})
    assert (result.status, "min_loss_scale" in result.reason) == ("diverged", True)


def test_a_non_finite_bf16_gradient_is_divergence(monkeypatch):
    monkeypatch.setattr(half_precision, "total_norm", lambda *_: torch.tensor(torch.nan))
    assert trial(precision="bf16-master").status == "diverged"


@pytest.mark.parametrize(
    ("precision", "optimizer"),
    [
        ("bf16-master", "prodigy"),
        ("bf16-master", "schedulefree-adamw"),
        ("fp16-lean", "schedulefree-adamw"),
        ("fp16-lean", "muon"),
        ("fp16-master", {"name": "adamw-8bit", "min_8bit_size": 1024}),
        ("fp16-lean", {"name": "galore-adamw", "target_modules": ["0.0"]}),
    ],
)
def test_the_inner_optimizers_evidence_holds(precision, optimizer):
    result = trial(precision=precision, optimizer=optimizer, train={"steps": 30})
    assert result.status == "ok", result.reason


def inactive(**settings):
    result = trial(**settings)
    assert result.status == "inactive", result.reason
    return result.reason


@pytest.mark.parametrize("name", ["bf16-master", "fp16-master", "fp16-lean"])
def test_without_the_wrapper_it_is_inactive(monkeypatch, name):
    unchangeable = property(lambda run: StandardUpdater, lambda run, updater: None)
    monkeypatch.setattr(Run, "make_updater", unchangeable, raising=False)
    assert "expected updates in float32" in inactive(precision=name, optimizer="sgd")


def test_masters_that_lose_their_low_bits_are_inactive(monkeypatch):
    def write_and_round(master):
        master.params[0].copy_(master.tensor)
        master.tensor.copy_(master.params[0])

    monkeypatch.setattr(master_weights.MasterCopy, "write_model", write_and_round)
    assert "0 of them with extra precision" in inactive(precision="bf16-master")


def test_an_unscaled_loss_is_inactive(monkeypatch):
    monkeypatch.setattr(DynamicLossScaler, "scale", lambda scaler, loss: loss)
    assert "saw a first scale of 1" in inactive(precision="fp16-master")


def test_unflattened_masters_are_inactive(monkeypatch):
    def per_tensor(treatment, groups, make):
        return MasterWeights(groups, make, treatment.scaler())

    monkeypatch.setattr(MasterPrecision, "wrap", per_tensor)
    assert "expected one flat copy per group" in inactive(precision=FLAT)


def test_lean_that_keeps_its_copies_is_inactive(monkeypatch):
    monkeypatch.setattr(memory_efficient, "_free_storage", lambda tensor: None)
    assert "one tensor at most" in inactive(precision="fp16-lean")


@pytest.mark.parametrize(
    ("precision", "optimizer", "reason"),
    [("fp16-lean", "prodigy", "Use fp16-master"), (FLAT, "adafactor", "flat vectors")],
)
def test_the_plan_refuses_what_cannot_work(precision, optimizer, reason):
    found = verdict(precision=precision, optimizer=optimizer)
    assert (found.status, reason in found.reason) == ("invalid", True)


def test_a_users_optimizer_that_lean_refuses_is_invalid():
    result = trial(precision="fp16-lean", optimizer={"target": "prodigyopt:Prodigy"})
    assert (result.status, "this cell has Prodigy" in result.reason) == ("invalid", True)


def test_scaler_options_that_do_not_fit_are_bad_input():
    with pytest.raises(InputError, match="min_loss_scale"):
        cell(precision={"name": "fp16-lean", "init_scale": 1, "min_loss_scale": 2})
