import pytest
import torch
import torch.nn.functional as F
from support.tiny_models import fit, tied_lm
from torch import nn

import optlab.nn as onn


def test_bitlinear_gives_the_worked_values():
    layer = onn.BitLinear(4, 1, bias=False)
    layer.weight.data = torch.tensor([[0.9, -0.1, 0.4, -0.6]])
    assert layer(torch.eye(4)).flatten().tolist() == [0.5, 0.0, 0.5, -0.5]
    x = torch.tensor([[127.0, 0.4, -63.6, 1.5], [1.27, 0.004, -0.636, 0.016]])
    expected = torch.tensor([[127.0, 0, -64, 2], [1.27, 0, -0.64, 0.02]])
    torch.testing.assert_close(layer.quantized_input(x), expected)


@pytest.mark.parametrize("norm", [False, True])
def test_bitlinear_matches_transformers_with_straight_through_gradients(norm):
    from transformers.integrations.bitnet import ActQuant, WeightQuant

    torch.manual_seed(0)
    layer, x = onn.BitLinear(24, 8, norm=norm), torch.randn(2, 5, 24, requires_grad=True)
    with torch.compiler.set_stance("force_eager"):
        normed = F.rms_norm(x, (24,), eps=1e-6) if norm else x
        expected = F.linear(ActQuant.apply(normed), WeightQuant.apply(layer.weight), layer.bias)
    inputs = (x, layer.weight, layer.bias)
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(
        torch.autograd.grad(layer(x).square().sum(), inputs),
        torch.autograd.grad(expected.square().sum(), inputs),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_bitlinear_weights_are_ternary_in_every_dtype(dtype):
    assert onn.BitLinear(64, 64, dtype=dtype).quantized_weight().unique().numel() == 3


@pytest.mark.parametrize("kind", ["bitnet", "qat-int8"])
def test_zeros_stay_finite(kind):
    layer = onn.convert_linear(nn.Linear(8, 8), kind)
    nn.init.zeros_(layer.weight)
    assert torch.equal(layer(torch.zeros(8)), layer.bias)


def test_each_group_has_its_own_step_and_the_last_may_be_short():
    x = torch.tensor([[3.0, 1.4, -0.6, 30.0, -14.0, 4.0, 0.2]], requires_grad=True)
    rounded = onn.fake_quantize(x, 3, group_size=3)
    torch.testing.assert_close(rounded, torch.tensor([[3.0, 1, -1, 30, -10, 0, 0.2]]))
    rounded.sum().backward()
    assert torch.equal(x.grad, torch.ones(1, 7))


def test_rounding_matches_torchs_fake_quantizer():
    x = torch.randn(6, 40, generator=torch.Generator().manual_seed(0))
    steps, zeros = x.abs().amax(1) / 127, torch.zeros(6, dtype=torch.int32)
    expected = torch.fake_quantize_per_channel_affine(x, steps, zeros, 0, -127, 127)
    torch.testing.assert_close(onn.fake_quantize(x), expected)


def test_stochastic_rounding_is_unbiased_and_off_in_evaluation():
    torch.manual_seed(0)
    x = torch.tensor([1.0, 0.3, -0.8]).repeat(20_000, 1)
    mean = onn.fake_quantize(x, 2, rounding="stochastic").mean(0)
    torch.testing.assert_close(mean, x[0], atol=0.015, rtol=0)
    layer = onn.QATLinear(3, 8, bits=4, rounding="stochastic")
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))


def test_quantization_starts_at_the_start_step_without_recompiling():
    model, x, graphs = nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8), []
    plain = model(x)
    onn.replace_linear(model, "qat-int8", bits=4, start_step=2)
    with pytest.raises(RuntimeError, match="set_qat_step"):
        model(x)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    same = []
    for step in range(4):
        onn.set_qat_step(model, step)
        same.append(torch.equal(compiled(x), plain))
    assert same == [True, True, False, False]
    assert len(graphs) == 1
    assert list(model.state_dict()) == ["0.weight", "0.bias"]


def test_activation_bits_of_zero_round_the_weights_only():
    layer, x = onn.QATLinear(8, 8, bits=3, activation_bits=0), torch.randn(4, 8)
    assert torch.equal(layer(x), F.linear(x, onn.fake_quantize(layer.weight, 3), layer.bias))


@pytest.mark.parametrize("kind", ["bitnet", "qat-int8"])
def test_the_loss_falls(kind):
    model = tied_lm()
    onn.replace_linear(model, kind)
    losses = fit(model)
    assert losses[-1] < losses[0] - 1
