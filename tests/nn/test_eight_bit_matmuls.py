"""torchao's int8 and MXFP8 linear layers, against float64."""

import copy

import pytest
import torch
from support.swapped_trials import failed_claims, ok, verdict
from torch import nn

from optlab.nn import convert_fp8, convert_int8_matmuls

pytest.importorskip("torchao")

CONVERT = {
    "int8-ao": convert_int8_matmuls,
    "mxfp8-ao": lambda model: convert_fp8(model, "ao", recipe="mxfp8"),
}
LAYERS = {
    "int8-ao": ("optlab.nn.int8_ao.Int8MatmulLinear", "int8"),
    "mxfp8-ao": ("optlab.nn.mxfp8_ao.MXLinear", "FP8"),
}


def output_and_gradients(model, x):
    x = x.clone().requires_grad_()
    out = model(x)
    out.square().sum().backward()
    return [out.detach(), x.grad, *(param.grad for param in model.parameters())]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize(("name", "error"), [("int8-ao", 0.03), ("mxfp8-ao", 0.1)])
def test_outputs_and_gradients_are_near_float64(name, error, tokens, autocast, device):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 96)).to(device), torch.randn(tokens, 64, device=device)
    exact = output_and_gradients(copy.deepcopy(model).double(), x.double())
    weight = model[0].weight
    CONVERT[name](model)
    assert model[0].weight is weight
    model.forward = torch.autocast(device, torch.bfloat16, enabled=autocast)(model.forward)
    found = output_and_gradients(model, x)
    assert found[0].dtype == (torch.bfloat16 if autocast else torch.float32)
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)]
    assert max(errors) < error
    assert errors[0] > 0.004  # more than bf16 alone would give


@pytest.mark.parametrize("name", CONVERT)
def test_a_trial_is_marked_emulated_and_is_inactive_in_bf16(name, monkeypatch):
    layer, form = LAYERS[name]
    result = ok(precision=name)
    assert result.emulated
    # Per token: two blocks of two 32 x 64 layers, beside a head of 32 x 128.
    assert result.figures[f"{form.lower()}_matmul_share"] == pytest.approx(2 / 3)
    monkeypatch.setattr(f"{layer}.forward", nn.Linear.forward)
    assert failed_claims(precision=name) == f"{form} matmuls"


@pytest.mark.parametrize("name", CONVERT)
def test_plan_refuses_old_gpus_and_other_linear_layers(name):
    assert "8.0" in verdict(precision=name, on={"device": "cuda", "capability": (7, 5)}).reason
    assert "both replace" in verdict(precision=name, layers="bitnet").reason


@pytest.mark.parametrize(("name", "multiple"), [("int8-ao", 8), ("mxfp8-ao", 32)])
def test_layers_of_other_sizes_are_refused(name, multiple):
    with pytest.raises(ValueError, match=f"multiples of {multiple}"):
        CONVERT[name](nn.Sequential(nn.Linear(20, 32)))
