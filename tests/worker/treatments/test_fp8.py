import pytest
import torch
from support.swapped_trials import failed_claims, host, ok, trial, verdict
from support.te import stand_in
from support.tiny_models import Block
from torch import nn

from optlab.errors import InputError

# Per token: two blocks of two 32 x 64 layers, beside a head of 32 x 128.
SHARE = 4 * 32 * 64 / (4 * 32 * 64 + 32 * 128)


@pytest.fixture
def te():
    with stand_in() as state:
        yield state


def gpu(capability, cuda="12.9"):
    packages = host().packages | {"transformer-engine": "2.21.0", "triton": "3.6.0"}
    return {"device": "cuda", "capability": capability, "cuda": cuda, "packages": packages}


@pytest.mark.parametrize("other", [{}, {"checkpointing": "recompute"}], ids=str)
@pytest.mark.parametrize(
    "precision",
    [
        "fp8-ao",
        {"name": "fp8-ao", "recipe": "rowwise"},
        "fp8-te",
        {"name": "fp8-te", "recipe": "delayed", "amax_history_len": 8, "fp8_format": "e4m3"},
    ],
    ids=str,
)
def test_it_trains_and_reports_the_share_of_work_in_fp8(precision, other, te):
    result = ok(precision=precision, train={"accumulation": 2}, **other)
    assert result.figures["fp8_matmul_share"] == pytest.approx(SHARE)
    assert result.val_loss < result.curves["val_loss"].values[0]
    assert None not in te.calls


@pytest.mark.parametrize("name", ["fp8-ao", "fp8-te"])
def test_the_head_and_adapters_change_the_share(name, te):
    assert ok(precision={"name": name, "head": True}).figures["fp8_matmul_share"] == 1
    share = 4 * 32 * 64 / (4 * 32 * 64 + 32 * 128 + 4 * 8 * (32 + 64))
    assert ok(precision=name, adapter="lora").figures["fp8_matmul_share"] == pytest.approx(share)


@pytest.mark.parametrize("attention", ["auto", "math"])
def test_attention_counts_as_work_outside_fp8(attention, shakespeare):
    shape = {"depth": 1, "heads": 2, "width": 32, "context": 16, "attention": attention}
    gpt = {"name": "gpt", "data": "shakespeare", **shape}
    result = ok(workload=gpt, precision="fp8-ao", train={"eval_samples": 2})
    share = 12 * 32 * 32 / (12 * 32 * 32 + 2 * 16 * 32 + 32 * 65)
    assert result.figures["fp8_matmul_share"] == pytest.approx(share)
    assert result.emulated


def test_torchao_layers_that_multiply_in_bf16_are_inactive(monkeypatch):
    from optlab.nn.fp8_ao import AOLinear

    monkeypatch.setattr(AOLinear, "forward", nn.Linear.forward)
    assert failed_claims(precision="fp8-ao") == "FP8 matmuls"


def test_te_layers_outside_their_context_are_inactive(monkeypatch, te):
    monkeypatch.setattr("optlab.nn.fp8_te.TELinear.fp8_context", lambda self: None)
    assert failed_claims(precision="fp8-te") == "FP8 matmuls"


def test_layers_that_are_never_called_are_inactive(monkeypatch):
    monkeypatch.setattr(Block, "forward", lambda self, x: x)
    assert "the model to call its FP8 layers" in failed_claims(precision="fp8-ao")


def test_a_model_with_no_aligned_layer_is_invalid():
    result = trial(precision="fp8-ao", shape={"width": 30})
    assert (result.status, "multiples of 16" in result.reason) == ("invalid", True)


def test_a_recipe_that_the_library_refuses_is_unavailable(te):
    result = trial(precision={"name": "fp8-te", "recipe": "mxfp8"})
    assert (result.status, "capability 10" in result.reason) == ("unavailable", True)


@pytest.mark.parametrize(
    ("precision", "on", "words"),
    [
        ("fp8-te", {"packages": {}}, 'pip install --no-build-isolation "transformer_engine'),
        ("fp8-te", gpu((8, 0)), "8.9"),
        ("fp8-te", gpu((8, 9)), None),
        ({"name": "fp8-te", "recipe": "block"}, gpu((9, 0)), None),
        ({"name": "fp8-te", "recipe": "block"}, gpu((9, 0), "12.8"), "CUDA 12.9"),
        ({"name": "fp8-te", "recipe": "mxfp8"}, gpu((9, 0)), "10.0"),
        ({"name": "fp8-te", "recipe": "mxfp8"}, gpu((12, 0)), "no mxfp8"),
        ("fp8-ao", {}, None),
        ("fp8-ao", gpu((8, 0)), "8.9"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_plan_knows_the_hardware(precision, on, words):
    found = verdict(precision=precision, on=on)
    assert found.status == ("unavailable" if words else "runnable")
    assert not words or words in found.reason


def test_delayed_scaling_is_refused_under_a_compiler_and_owns_its_options():
    delayed = {"name": "fp8-te", "recipe": "delayed"}
    assert verdict(precision=delayed, compile="inductor", on=gpu((9, 0))).status == "invalid"
    assert verdict(precision="fp8-te", compile="inductor", on=gpu((9, 0))).status == "runnable"
    with pytest.raises(InputError, match="margin only applies"):
        verdict(precision={"name": "fp8-te", "margin": 1})


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", ["none", "recompute", "offload"])
@pytest.mark.parametrize("precision", ["fp8-ao", "fp8-te", {"name": "fp8-te", "recipe": "delayed"}])
def test_real_fp8_trains(precision, checkpointing):
    if precision != "fp8-ao":
        pytest.importorskip("transformer_engine.pytorch")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs compute capability 8.9")
    result = ok(device="cuda", precision=precision, checkpointing=checkpointing)
    assert result.figures["fp8_matmul_share"] == pytest.approx(SHARE)
    assert not result.emulated
