import copy
import subprocess
import sys

import pytest
import torch
from support.tiny_models import fit, hf_gpt2, hf_t5, relative_error, tied_lm, tokens
from torch import nn

import optlab.nn as onn

KINDS = ["int8", "nf4", "bitnet", "qat-int8"]
# The error of one layer's output: about 2^-bits, and far above zero.
TOLERANCE = {"int8": 0.03, "nf4": 0.15, "bitnet": 0.7, "qat-int8": 0.03}


def test_importing_loads_no_optional_library():
    code = (
        "import sys, optlab.nn; "
        "print(*{'bitsandbytes', 'peft', 'torchao', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize("order", ["l", "e", "le", "el"])
@pytest.mark.parametrize("kind", [*KINDS, "frozen-int8", "fp8"])
def test_tied_weights_stay_tied(kind, order):
    model = tied_lm()
    shared, count = model.embed.weight, len(list(model.parameters()))
    for step in order:
        if step == "e":
            assert onn.replace_embedding(model, "bnb-embedding").replaced == ("embed",)
        elif kind == "fp8":
            assert "head" in onn.convert_fp8(model).replaced
        elif kind in ("nf4", "frozen-int8"):
            options = {"trainable": False} if kind != "nf4" else {}
            report = onn.replace_linear(model, kind.removeprefix("frozen-"), **options)
            assert "tied to embed.weight" in report.skipped["head"]
        else:
            assert "head" in onn.replace_linear(model, kind).replaced
    before = shared.detach().clone()
    fit(model, steps=2)
    assert model.head.weight is model.embed.weight is shared
    assert len(list(model.parameters())) == count
    assert not torch.equal(shared, before)


def test_a_tie_through_memory_alone_is_seen():
    model = tied_lm()
    model.head.weight = nn.Parameter(model.embed.weight.data)
    assert "tied" in onn.replace_linear(model, "nf4").skipped["head"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_values_bias_dtype_and_frozen_flags_carry_over(kind, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64, bias=False), nn.Linear(64, 64))
    model.to(dtype).eval()[2].requires_grad_(False)
    plain, x = copy.deepcopy(model), torch.randn(2, 5, 64, dtype=dtype)
    rng = torch.get_rng_state()
    assert onn.replace_linear(model, kind).replaced == ("0", "1", "2")
    assert torch.equal(torch.get_rng_state(), rng)
    for new, old in zip(model, plain, strict=True):
        assert new(x).dtype == dtype
        assert 0 < relative_error(new(x), old(x)) < TOLERANCE[kind]
        assert not new.training
        assert new.weight.requires_grad == (old.weight.requires_grad and kind != "nf4")
    assert model[1].bias is None
    assert torch.equal(model[0].bias, plain[0].bias)
    assert (model[0].bias.requires_grad, model[2].bias.requires_grad) == (True, False)


@pytest.mark.parametrize("kind", KINDS)
def test_autocast_is_followed_and_leaves_the_bias_in_fp32(kind):
    layer = onn.convert_linear(nn.Linear(32, 16), kind)
    x = torch.randn(2, 3, 32, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x)
    out.sum().backward()
    assert (out.dtype, layer.bias.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(layer.bias.grad, torch.full((16,), 6.0))
    assert x.grad.abs().sum() > 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_swapped_model_saves_loads_and_copies(kind, tmp_path):
    model = tied_lm().requires_grad_(False)
    onn.replace_linear(model, kind)
    expected = model(tokens())
    assert torch.equal(copy.deepcopy(model)(tokens()), expected)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    other = tied_lm().requires_grad_(False)
    for parameter in other.parameters():
        parameter.mul_(3)
    onn.replace_linear(other, kind)
    other.load_state_dict(torch.load(tmp_path / "model.pt"))
    assert torch.equal(other(tokens()), expected)


def test_patterns_choose_whole_parts_of_names():
    report = onn.replace_linear(tied_lm(depth=11), "bitnet", include="blocks.1", exclude=["d*n"])
    assert report.replaced == ("blocks.1.up",)
    assert report.skipped["blocks.1.down"] == "excluded"
    assert report.skipped["blocks.10.up"] == "not included"
    assert "replaced 1 of 23" in str(report)
    nested = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)))
    assert onn.replace_linear(nested, "bitnet", exclude="^0").replaced == ("1.0",)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("int4", {}, "kind must be one of"),
        ("bnb-embedding", {}, "replace_embedding"),
        ("bitnet", {"exclude": "haed"}, "exclude: 'haed' matches no module"),
        ("bitnet", {"bits": 4}, "no option 'bits'"),
        ("qat-int8", {"bits": 1}, "bits"),
        ("qat-int8", {"rounding": "up"}, "rounding"),
        ("qat-int8", {"group_size": 0}, "group_size"),
        ("qat-int8", {"start_step": -1}, "start_step"),
        ("nf4", {"block_size": 48}, "block_size"),
        ("int8", {"threshold": -1}, "threshold"),
    ],
)
def test_bad_options_are_named_and_change_nothing(kind, options, message):
    model = tied_lm()
    before = list(model.modules())
    with pytest.raises(ValueError, match=message):
        onn.replace_linear(model, kind, **options)
    assert list(model.modules()) == before


def test_a_lone_layer_points_to_convert_linear():
    with pytest.raises(ValueError, match="convert_linear"):
        onn.replace_linear(nn.Linear(4, 4), "bitnet")


@pytest.mark.parametrize("kind", KINDS)
def test_a_shared_module_stays_shared(kind):
    layer = nn.Linear(16, 16)
    model = nn.Sequential(layer, nn.ReLU(), layer)
    assert onn.replace_linear(model, kind).replaced == ("0",)
    assert model[0] is model[2] is not layer


def test_layers_that_a_swap_would_change_are_skipped():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    model = nn.Sequential(Doubled(4, 4), normed, nn.LazyLinear(4), onn.BitLinear(4, 4))
    report = onn.replace_linear(model, "qat-int8")
    assert not report.replaced
    words = ["forward", "parametrization", "lazy", "BitLinear"]
    assert all(word in why for word, why in zip(words, report.skipped.values(), strict=True))


def test_hooks_carry_over_and_can_still_be_removed():
    model, calls = nn.Sequential(nn.Linear(4, 4)), []
    handle = model[0].register_forward_hook(lambda *args: calls.append(1))
    onn.replace_linear(model, "bitnet")
    model(torch.ones(4))
    handle.remove()
    model(torch.ones(4))
    assert calls == [1]


def test_torchs_encoder_calls_the_new_layers_in_evaluation():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), 1)
    report = onn.replace_linear(model, "bitnet")
    assert "never calls" in report.skipped["layers.0.self_attn.out_proj"]
    x, padding = torch.randn(2, 4, 16), torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0]]).bool()
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert relative_error(model.eval()(x, src_key_padding_mask=padding), expected) < 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_on_the_meta_device_only_kinds_that_need_no_values_apply(kind):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(16, 16))
    report = onn.replace_linear(model, kind)
    if kind == "nf4":
        assert "meta device" in report.skipped["0"]
    else:
        assert report.replaced == ("0",)
        model.to_empty(device="cpu")[0].reset_parameters()
        assert model(torch.ones(2, 16)).isfinite().all()


@pytest.mark.parametrize("kind", ["int8", "nf4", "qat-int8"])
def test_hugging_face_models_keep_their_function(kind):
    for model, extra in [(hf_gpt2().eval(), {}), (hf_t5().eval(), {"labels": tokens()})]:
        expected = model(tokens(), **extra).logits
        report = onn.replace_linear(model, kind)
        assert len(report.replaced) >= 8
        assert 0 < relative_error(model(tokens(), **extra).logits, expected) < 3 * TOLERANCE[kind]
        assert model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*KINDS, "frozen-int8"])
@pytest.mark.parametrize("swap_first", [False, True])
def test_swapped_models_train_on_cuda(kind, swap_first):
    model = tied_lm(width=64) if swap_first else tied_lm(width=64).cuda()
    options = {"trainable": False} if kind == "frozen-int8" else {}
    onn.replace_linear(model, kind.removeprefix("frozen-"), **options)
    losses = fit(model.cuda())
    assert losses[-1] < losses[0]
