"""The evidence of the zoo's optimizers, and what a trial sets for them."""

import pytest
import torch
from support.swapped_trials import failed_claims, ok, verdict

from optlab.errors import InputError

library = pytest.importorskip("pytorch_optimizer")
pytest.importorskip("opt_einsum")


@pytest.mark.parametrize(
    ("name", "switch", "claim"),
    [
        ("soap", {"max_precondition_dim": 1}, "moments in a rotated basis"),
        ("kron", {"max_size_triangular": 1}, "a fitted triangular preconditioner"),
        ("ademamix", {"alpha": 0}, "a slow momentum in the update"),
        ("mars", {"gamma": 0}, "gradients corrected by their last change"),
    ],
)
def test_an_optimizer_whose_technique_is_switched_off_is_inactive(name, switch, claim):
    ok(optimizer=name)
    assert failed_claims(optimizer={"name": name, **switch}) == claim


def test_normuon_without_its_normalisation_is_inactive(monkeypatch):
    ok(optimizer="normuon")
    monkeypatch.setattr(library.NorMuon, "_step_muon_foreach", library.Muon._step_muon_foreach)
    assert failed_claims(optimizer="normuon") == "normalised rows"


def test_lion_that_is_adamw_is_inactive(monkeypatch):
    ok(optimizer="lion")
    monkeypatch.setattr("optlab.optim.zoo.pytorch_optimizers.Lion", torch.optim.AdamW)
    assert failed_claims(optimizer="lion") == "a momentum and no second moment"


def test_prodigy_schedulefree_without_either_half_is_inactive(monkeypatch):
    original = pytest.importorskip("prodigyplus").ProdigyPlusScheduleFree
    settings = {"optimizer": "prodigy-schedulefree", "train": {"steps": 10}}
    ok(**settings)
    monkeypatch.setattr(original, "calculate_d", lambda self, group: None)
    monkeypatch.setattr(original, "set_train_mode", lambda self, train: None)
    assert failed_claims(**settings) == "d to grow | evaluation at the averaged weights"


@pytest.mark.parametrize("name", ["soap", "kron"])
def test_speed_is_measured_over_whole_periods(name):
    result = ok(optimizer={"name": name, "precondition_frequency": 50}, train={"steps": 8})
    assert any("recurs every 50 steps" in note for note in result.notes)


def test_ademamix_warms_up_over_the_run():
    losses = [
        ok(optimizer={"name": "ademamix", **given}).losses
        for given in ({}, {"t_alpha_beta3": 4}, {"t_alpha_beta3": 400})
    ]
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.parametrize("name", ["soap", "ademamix"])
def test_16_bit_statistics_are_refused(name):
    assert "16 bits are too few" in verdict(optimizer=name, precision="bf16-true").reason
    ok(optimizer=name, precision={"name": "fp16-lean", "init_scale": 8})


def test_a_misspelled_option_is_refused():
    with pytest.raises(InputError, match="precondition_frequency"):
        verdict(optimizer={"name": "soap", "precondition_freq": 5})
