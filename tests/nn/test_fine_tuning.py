import copy

import pytest
import torch
from support.tiny_models import fit, gradients, hf_gpt2, lm_loss, relative_error, tied_lm, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

import optlab.nn as onn


def trainable(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("make", [tied_lm, hf_gpt2])
@pytest.mark.parametrize("kind", ["plain", "int8", "nf4", "bitnet", "qat-int8"])
def test_lora_starts_as_the_base_and_trains_the_adapters_alone(kind, make):
    model = make().eval().requires_grad_(False)
    onn.replace_linear(model, kind)
    start, cls = lm_loss(model).item(), type(model)
    base = [(parameter, parameter.detach().clone()) for parameter in model.parameters()]
    report = onn.add_lora(model, rank=4)
    assert "it is the head" in report.skipped[onn.find_head(model)]
    losses = fit(model, steps=5)
    assert losses[0] == pytest.approx(start, rel=1e-6)
    assert losses[-1] < start - 0.05
    assert type(model) is cls
    assert all("lora_" in name for name in trainable(model))
    assert all(torch.equal(now, before) for now, before in base)


def test_the_update_is_alpha_over_rank_times_b_a():
    model, x = nn.Sequential(nn.Linear(6, 5)), torch.randn(3, 6)
    base = model(x)
    onn.add_lora(model, rank=2, alpha=6)
    a, b = model[0].lora_A.default.weight, nn.init.normal_(model[0].lora_B.default.weight)
    torch.testing.assert_close(model(x), base + 3 * x @ a.T @ b.T)


@pytest.mark.filterwarnings("ignore:Merge lora module")
def test_adapters_on_nf4_merge_through_peft():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(3, 64)
    onn.replace_linear(model, "nf4")
    onn.add_lora(model)
    nn.init.normal_(model[0].lora_B.default.weight)
    expected = model(x)
    model[0].merge()
    assert relative_error(model(x), expected) < 0.2


def test_modules_to_save_train_in_place_and_keep_their_tie():
    model = tied_lm()
    onn.add_lora(model, rank=2, targets="up", modules_to_save=["head", "blocks.0.norm"])
    assert model.head.weight is model.embed.weight
    sizes = sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert sizes == 2 * 2 * (32 + 64) + 128 * 32 + 2 * 32
    fit(model, steps=2)
    other = tied_lm()
    onn.add_lora(other, rank=2, targets="up", modules_to_save=["head", "blocks.0.norm"])
    state = onn.lora_state_dict(model)
    assert not any("base_layer" in name for name in state)
    other.load_state_dict(state, strict=False)
    assert torch.equal(other(tokens()), model(tokens()))


def test_a_name_is_not_matched_against_the_end_of_another():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4)))
    assert onn.add_lora(model, modules_to_save="1").replaced == ("0",)
    assert type(model[1][0]) is nn.Linear


def test_a_shared_layer_has_one_adapter_under_all_its_names():
    layer = nn.Linear(4, 4)
    model = nn.Sequential(layer, nn.ReLU(), layer)
    onn.add_lora(model)
    assert model[0] is model[2] is not layer


def test_convolutions_are_the_default_where_the_head_is_the_only_linear_layer():
    model = nn.ModuleDict({"stem": nn.Conv2d(1, 4, 3), "head": nn.Linear(4, 2)})
    assert onn.add_lora(model).replaced == ("stem",)


def test_torchs_encoder_uses_its_adapters_in_evaluation():
    model, x = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), torch.randn(2, 4, 16)
    assert onn.add_lora(model).replaced == ("linear1", "linear2")
    nn.init.normal_(model.linear2.lora_B.default.weight)
    expected = model(x)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank"),
        ({"dropout": 1}, "dropout"),
        ({"targets": "q_proj"}, "targets: 'q_proj' matches no module"),
        ({"targets": "norm"}, "no layer can take an adapter"),
        ({"modules_to_save": "up"}, "blocks.0.up is quantized"),
    ],
)
def test_bad_options_are_named_and_change_nothing(options, message):
    model = tied_lm()
    onn.replace_linear(model, "nf4")
    before = trainable(model)
    with pytest.raises(ValueError, match=message):
        onn.add_lora(model, **options)
    assert trainable(model) == before


@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_prepare_kbit_freezes_and_keeps_norms_in_fp32_in_a_half_model(kind):
    model = tied_lm().bfloat16().requires_grad_(False)
    onn.replace_linear(model, kind)
    codes = model.blocks[0].up.weight.data.clone()
    model.embed.requires_grad_()
    assert onn.prepare_kbit(model) is model
    assert trainable(model) == set()
    assert model.blocks[0].norm.weight.dtype == torch.float32
    assert model.embed.weight.dtype == model(tokens()).dtype == torch.bfloat16
    assert torch.equal(model.blocks[0].up.weight.data, codes)
    onn.add_lora(model)
    adapters = trainable(model)
    assert trainable(onn.prepare_kbit(model)) == adapters
    losses = fit(model)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("attribute", ["qweight", "codebooks", "weight_scales", "W_q"])
def test_other_libraries_quantized_layers_are_never_cast(attribute):
    layer = nn.Module()
    layer.register_buffer(attribute, torch.zeros(4, dtype=torch.float16))
    layer.scales = nn.Parameter(torch.ones(4, dtype=torch.float16))
    model = nn.Sequential(layer, nn.Linear(4, 4))
    onn.cast_trainable(onn.prepare_kbit(model), torch.bfloat16)
    assert (layer.scales.dtype, model[1].weight.dtype) == (torch.float16, torch.bfloat16)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("input_grads", [False, True])
def test_prepare_kbit_makes_gradients_flow_under_reentrant_checkpointing(input_grads):
    model = onn.prepare_kbit(tied_lm(), input_grads=input_grads)
    onn.add_lora(model)
    x = model.embed(tokens())
    x += 1
    assert checkpoint(model.blocks[0], x, use_reentrant=True).requires_grad == input_grads
    features = onn.prepare_kbit(nn.Sequential(nn.Linear(2, 2)), input_grads=input_grads)
    assert features(torch.ones(2)).requires_grad == input_grads


def test_prepare_kbit_does_not_switch_checkpointing_on():
    model, calls = onn.prepare_kbit(hf_gpt2()), []
    onn.add_lora(model)
    model.transformer.h[0].mlp.register_forward_pre_hook(lambda *args: calls.append(1))
    lm_loss(model).backward()
    assert len(calls) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cast_trainable_splits_the_dtypes_and_keeps_ties(dtype):
    model = tied_lm()
    onn.add_lora(model)
    reference = copy.deepcopy(model)
    onn.cast_trainable(model.to(dtype), dtype)
    for parameter in model.parameters():
        assert parameter.dtype == (torch.float32 if parameter.requires_grad else dtype)
    assert model.head.weight is model.embed.weight
    with torch.autocast("cpu", dtype):
        loss = lm_loss(model)
    loss.backward()
    lm_loss(reference).backward()
    name = "blocks.0.up.lora_B.default.weight"
    assert relative_error(gradients(model)[name], gradients(reference)[name]) < 0.05


def test_cast_trainable_refuses_a_dtype_that_is_not_half():
    with pytest.raises(ValueError, match="frozen_dtype"):
        onn.cast_trainable(tied_lm(), torch.int8)
