"""The catalog's entries in real trials: closed forms, and evidence that can fail."""

from dataclasses import replace

import pytest
import torch
from support.fused import parameters, train
from support.wrapped_trials import cell, host, trial, verdict

from optlab import catalog
from optlab.catalog.technique import TensorShape
from optlab.optim import create, fused
from optlab.optim.flash import flash_adamw
from optlab.optim.fused import backends, scalars
from optlab.plan.rules import judge
from optlab.worker.meters.storage import state_of, total_bytes
from optlab.worker.treatments import optimizer as base

NAMES = [entry.name for entry in catalog.optimizers.fused.ENTRIES]
SHAPES = [(1,), (129,), (33, 7)]


def closed_form(name, options, params):
    entry = catalog.find("optimizer", name)
    group = entry.with_defaults(options)
    shapes = [
        TensorShape(p.shape, p.element_size(), group | {"use_muon": p.ndim > 1}) for p in params
    ]
    return sum(map(entry.state_bytes, shapes))


def failed_claims(result):
    assert result.status == "inactive", result.reason
    return [each.claim for each in result.evidence if not each.holds]


def building(monkeypatch, **overrides):
    """Make trials build the optimizer with other options than their label says."""
    construct = base.construct
    monkeypatch.setattr(
        base,
        "construct",
        lambda entry, groups, given, *more: construct(entry, groups, given | overrides, *more),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"rounding": "correction"}) for name in NAMES),
        ("compact-adamw", {"state_bits": 4}),
        ("compact-sgd", {"momentum": 0}),
        ("prodigy-fused", {"slice_p": 11, "betas": [0, 0.9]}),
    ],
)
def test_the_closed_form_is_the_state_s_size(name, options, dtype):
    params = parameters(SHAPES, dtype)
    optimizer = create(name, params, **options)
    train(optimizer, params, [0])
    assert total_bytes(state_of(optimizer)) == closed_form(name, options, params)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("precision", ["fp32", "bf16-true", "fp16-mixed"])
def test_a_trial_is_ok_and_names_its_back_end(name, precision):
    result = trial(optimizer=name, precision=precision, train={"steps": 30, "clip": 1.0})
    assert result.status == "ok", result.reason
    assert any(each.observed.startswith("the cpu-") for each in result.evidence)


def test_four_bits_run_in_backward():
    result = trial(optimizer={"name": "compact-adamw", "state_bits": 4}, update="in-backward")
    assert result.status == "ok", result.reason


def test_another_back_end_is_inactive(monkeypatch):
    building(monkeypatch, backend="torch")
    (claim,) = failed_claims(trial(optimizer="compact-adamw"))
    assert claim.endswith("back end")


@pytest.mark.parametrize(("label", "actual"), [(4, 8), (8, 4)])
def test_another_width_of_codes_is_inactive(label, actual, monkeypatch):
    building(monkeypatch, state_bits=actual)
    result = trial(optimizer={"name": "compact-lion", "state_bits": label})
    assert failed_claims(result) == [f"{label} bits for each value of a moment"]


def test_no_state_at_all_is_inactive(monkeypatch):
    building(monkeypatch, momentum=0.0)
    assert "state in 8 bits or fewer" in failed_claims(trial(optimizer="compact-sgd"))


@pytest.mark.parametrize("name", ["prodigy-fused", "dadapt-adamw-fused"])
def test_a_d_that_never_grows_is_inactive(name, monkeypatch):
    monkeypatch.setattr(scalars.Scalars, "write", lambda *args, **values: None)
    assert failed_claims(trial(optimizer=name)) == ["d to grow"]


def test_evaluating_at_the_training_point_is_inactive(monkeypatch):
    monkeypatch.setattr(fused.FusedScheduleFreeAdamW, "eval", lambda self: None)
    result = trial(optimizer="schedulefree-adamw-fused")
    assert failed_claims(result) == ["evaluation at the averaged weights"]


def test_a_trial_never_falls_back_to_plain_torch(monkeypatch):
    monkeypatch.setattr(backends, "library_or_reason", lambda: "no C compiler was found")
    result = trial(optimizer="compact-adamw")
    assert (result.status, "no C compiler" in result.reason) == ("unavailable", True)
    assert trial(optimizer={"name": "compact-adamw", "backend": "torch"}).status == "ok"


@pytest.mark.parametrize("optimizer", ["flash-adamw", {"name": "compact-sgd", "backend": "triton"}])
def test_what_needs_cuda_is_unavailable(optimizer):
    found = verdict(optimizer=optimizer)
    assert found.status == "unavailable"
    assert "cuda" in found.reason.lower()


def test_a_missing_peer_names_its_remedy():
    found = judge(cell(optimizer="torchao-adamw-4bit"), replace(host(), packages={}))
    assert (found.status, "torch-optlab[ao]" in found.reason) == ("unavailable", True)


@pytest.mark.parametrize("name", ["torchao-adamw-8bit", "torchao-adamw-4bit"])
def test_torchao_s_closed_form(name):
    pytest.importorskip("torchao")
    params = parameters([(100,), (4097,), (64, 128)])
    optimizer = create(name, params)
    with torch.compiler.set_stance("force_eager"):
        train(optimizer, params, [0])
    assert total_bytes(state_of(optimizer)) == closed_form(name, {}, params)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, None), (torch.bfloat16, 24)])
def test_flashoptim_gets_a_correction_term_only_where_it_has_an_effect(dtype, bits, monkeypatch):
    flashoptim = pytest.importorskip("flashoptim")
    monkeypatch.setattr(flashoptim, "FlashAdamW", lambda groups, **options: options)
    options = flash_adamw([{"params": parameters(SHAPES, dtype)}], master_weight_bits=24)
    assert options == {"master_weight_bits": bits}


@pytest.mark.gpu
def test_flashoptim_s_closed_form():
    pytest.importorskip("flashoptim")
    params = parameters([(64, 128)], torch.bfloat16, device="cuda")
    optimizer = create("flash-adamw", params)
    train(optimizer, params, [0])
    assert total_bytes(state_of(optimizer)) == closed_form("flash-adamw", {}, params)
