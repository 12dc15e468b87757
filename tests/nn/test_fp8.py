import copy
import dataclasses
import importlib.util

import pytest
import torch
from support.te import stand_in
from support.tiny_models import (
    fit,
    gradients,
    hf_gpt2,
    hf_t5,
    lm_loss,
    relative_error,
    tied_lm,
    tokens,
)
from torch import nn

import optlab.nn as onn
from optlab.nn import checkpointing


@pytest.fixture
def te():
    with stand_in() as state:
        yield state


def backward(model, loss=lm_loss, device="cpu"):
    torch.manual_seed(5)
    with torch.autocast(device, torch.bfloat16), onn.fp8_autocast(model):
        value = loss(model)
    value.backward()
    return gradients(model)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_torchao_rounds_to_fp8_and_trains(recipe):
    plain, model = tied_lm(), tied_lm()
    assert len(onn.convert_fp8(model, "ao", recipe=recipe).replaced) == 5
    assert 0.005 < relative_error(model(tokens()), plain(tokens())) < 0.15
    assert list(model.state_dict()) == list(plain.state_dict())
    losses = fit(model, steps=5)
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_padding_the_tokens_changes_nothing(recipe):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    ours, x = nn.Sequential(nn.Linear(32, 16)), torch.randn(3, 7, 32)
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    theirs = convert_to_float8_training(copy.deepcopy(ours), config=config)
    onn.convert_fp8(ours, recipe=recipe)
    for model in (ours, theirs):
        model(x).square().sum().backward()
    torch.testing.assert_close(gradients(ours), gradients(theirs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", ["ao", "te"])
def test_sizes_are_checked_before_anything_runs(backend, te):
    model = nn.Sequential(nn.Linear(30, 32), nn.Linear(32, 32), nn.MultiheadAttention(32, 2))
    report = onn.convert_fp8(model, backend)
    assert report.replaced == ("1",)
    assert "multiples of 16, not 30 and 32" in report.skipped["0"]
    assert "never calls" in report.skipped["2.out_proj"]
    with pytest.raises(ValueError, match=r"no layer can run in FP8.*multiples of 16"):
        onn.convert_fp8(nn.Sequential(nn.Linear(30, 30)), backend)


@pytest.mark.parametrize(
    ("backend", "options", "message"),
    [
        ("msamp", {}, "backend"),
        ("ao", {"recipe": "delayed"}, "recipe"),
        ("ao", {"margin": 1}, "margin"),
        ("te", {"recipe": "rowwise"}, "recipe"),
        ("te", {"amax_history_len": 16}, "Float8CurrentScaling has no option 'amax_history_len'"),
        ("te", {"fp8_format": "e5m2"}, "fp8_format"),
    ],
)
def test_bad_options_are_named(backend, options, message, te):
    with pytest.raises(ValueError, match=message):
        onn.convert_fp8(tied_lm(), backend, **options)


def test_the_context_refuses_a_model_that_was_not_converted():
    with pytest.raises(ValueError, match="convert_fp8"):
        onn.fp8_autocast(tied_lm())


def test_without_transformer_engine_the_error_gives_the_install_command():
    if importlib.util.find_spec("transformer_engine"):
        pytest.skip("Transformer Engine is installed")
    with pytest.raises(ImportError, match=r"pip install .*transformer_engine\[pytorch\]"):
        onn.convert_fp8(tied_lm(), "te")


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        ("current", "Float8CurrentScaling"),
        ("delayed", "DelayedScaling"),
        ("block", "Float8BlockScaling"),
        ("mxfp8", "MXFP8BlockScaling"),
    ],
)
def test_te_runs_every_layer_under_the_chosen_recipe(recipe, name, te):
    te.capability = (10, 0)
    plain, model = tied_lm(width=128), tied_lm(width=128)
    parameters, rng = list(model.parameters()), torch.get_rng_state()
    onn.convert_fp8(model, "te", recipe=recipe)
    assert torch.equal(torch.get_rng_state(), rng)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert model.head.weight is model.embed.weight
    found = backward(model)  # 21 tokens, which no recipe takes unpadded.
    assert [type(used).__name__ for used in te.calls] == [name] * 5
    lm_loss(plain).backward()
    assert all(relative_error(found[key], grad) < 0.2 for key, grad in gradients(plain).items())


def test_te_passes_the_recipes_settings_on(te):
    model = tied_lm()
    onn.convert_fp8(model, "te", recipe="delayed", fp8_format="e4m3", amax_history_len=16, margin=1)
    backward(model)
    used = te.calls[0]
    assert (used.fp8_format.name, used.amax_history_len, used.margin) == ("E4M3", 16, 1)


def test_te_refuses_a_recipe_that_the_device_lacks(te):
    with pytest.raises(RuntimeError, match=r"mxfp8.*capability 10"):
        onn.convert_fp8(tied_lm(), "te", recipe="mxfp8")


def test_te_block_scaling_needs_multiples_of_128(te):
    with pytest.raises(ValueError, match="multiples of 128"):
        onn.convert_fp8(tied_lm(), "te", recipe="block")


def test_te_leaves_a_shared_layer_out_of_delayed_scaling(te):
    layer = nn.Linear(16, 16)
    model = nn.Sequential(layer, layer, nn.Linear(16, 16))
    assert "one call" in onn.convert_fp8(model, "te", recipe="delayed").skipped["0"]


def test_te_checkpoints_of_stateless_recipes_load_into_plain_models(te):
    model, delayed = tied_lm(), tied_lm()
    onn.convert_fp8(model, "te")
    onn.convert_fp8(delayed, "te", recipe="delayed")
    assert list(model.state_dict()) == list(tied_lm().state_dict())
    model.load_state_dict(tied_lm().state_dict())
    assert "head._extra_state" in delayed.state_dict()


def test_te_delayed_scales_are_saved_as_plain_tensors_and_load_back(te):
    def delayed(history):
        model = torch.nn.Sequential(torch.nn.Linear(16, 16))
        onn.convert_fp8(model, "te", recipe="delayed", amax_history_len=history)
        return model

    trained, resumed = delayed(4), delayed(4)
    resumed.load_state_dict(trained.state_dict())  # which has no scales yet
    for largest in (2.0, 7.0):
        with onn.fp8_autocast(trained):
            trained(torch.full((16, 16), largest))
    resumed.load_state_dict(trained.state_dict())
    scaling = resumed[0].fp8_meta["scaling_fwd"]
    assert scaling.amax_history[:, 0].tolist() == [7, 2, 0, 0]
    assert scaling.scale.tolist() == [64] * 3
    with pytest.raises(ValueError, match="amax_history_len"):
        delayed(8).load_state_dict(trained.state_dict())


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("make", [lambda: tied_lm(dropout=0.5), hf_gpt2, hf_t5])
def test_te_recomputes_in_fp8_with_the_same_gradients(make, offload, te, monkeypatch):
    def loss(model):
        return model(tokens(), labels=tokens()).loss if make is hf_t5 else lm_loss(model)

    moved, to_host = [], checkpointing.to_host
    monkeypatch.setattr(checkpointing, "to_host", lambda x: moved.append(1) or to_host(x))
    plain, model = make(), make()
    for each in (plain, model):
        next(each.parameters()).requires_grad_(False)
        onn.convert_fp8(each, "te", recipe="delayed")
    onn.checkpoint_blocks(model, offload=offload)
    expected, calls = backward(plain, loss), len(te.calls)
    torch.testing.assert_close(backward(model, loss), expected, atol=1e-5, rtol=1e-5)
    assert len(te.calls) > 2 * calls
    assert None not in te.calls
    assert bool(moved) == offload


@pytest.mark.parametrize("backend", ["ao", "te"])
def test_lora_goes_on_top_of_fp8_layers(backend, te):
    model = tied_lm()
    onn.convert_fp8(model, backend)
    assert len(onn.add_lora(model).replaced) == 4
    assert backward(model)["blocks.0.up.lora_B.default.weight"].abs().sum() > 0


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "recompute", "offload"])
@pytest.mark.parametrize(
    ("backend", "recipe"),
    [("ao", "tensorwise"), ("ao", "rowwise"), ("te", "current"), ("te", "delayed")],
)
def test_real_fp8_gradients_follow_fp32(backend, recipe, mode):
    if backend == "te":
        pytest.importorskip("transformer_engine.pytorch")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs compute capability 8.9")
    plain, model = tied_lm(width=128).cuda(), tied_lm(width=128).cuda()
    onn.convert_fp8(model, backend, recipe=recipe)
    if mode:
        onn.checkpoint_blocks(model, offload=mode == "offload")
    for _ in range(3):  # Delayed scaling needs a history.
        model.zero_grad()
        found = backward(model, device="cuda")
    lm_loss(plain).backward()
    errors = [relative_error(found[key], grad) for key, grad in gradients(plain).items()]
    assert 0.02 < max(errors) < 0.3
