"""The update rules against galore-torch, bitsandbytes and float64 arithmetic."""

import pytest
import torch
from support.galore import PROJ_TYPES, small_model, train
from torch import nn

from optlab.optim.galore import GaLoreAdafactor, GaLoreAdamW, GaLoreAdamW8bit

ADAMW = {"lr": 0.01, "weight_decay": 0.1, "no_deprecation_warning": True}
ADAFACTOR = {"lr": 0.01, "relative_step": False, "scale_parameter": False}
RULES = {
    "adamw": (GaLoreAdamW, ADAMW),
    "adamw-uncorrected": (GaLoreAdamW, ADAMW | {"correct_bias": False, "betas": (0.8, 0.9)}),
    "adafactor": (GaLoreAdafactor, ADAFACTOR | {"weight_decay": 0.1}),
    "adafactor-momentum": (GaLoreAdafactor, ADAFACTOR | {"beta1": 0.9, "clip_threshold": 0.5}),
    "adafactor-relative": (GaLoreAdafactor, {"weight_decay": 0.1}),
    "adafactor-warm-up": (GaLoreAdafactor, {"warmup_init": True, "scale_parameter": False}),
}


@pytest.fixture(scope="module")
def original():
    module = pytest.importorskip("galore_torch")
    return {GaLoreAdamW: module.GaLoreAdamW, GaLoreAdafactor: module.GaLoreAdafactor}


def random_steps(cls, options, projection, steps=50):
    generator = torch.Generator().manual_seed(0)
    shapes = [(24, 10), (10, 24), (12, 12), (7,), (5, 6), (3, 4, 5)]
    params = [nn.Parameter(torch.randn(shape, generator=generator)) for shape in shapes]
    optimizer = cls([{"params": params[:3], **projection}, {"params": params[3:]}], **options)
    for _ in range(steps):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator)
        optimizer.step()
    return params


@pytest.mark.parametrize("proj_type", PROJ_TYPES)
@pytest.mark.parametrize("rule", RULES)
def test_fifty_steps_match_galore_torch(original, rule, proj_type):
    cls, options = RULES[rule]
    projection = {"rank": 4, "update_proj_gap": 7, "scale": 0.25, "proj_type": proj_type}
    theirs = random_steps(original[cls], options, projection)
    torch.testing.assert_close(random_steps(cls, options, projection), theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("proj_type", PROJ_TYPES)
@pytest.mark.parametrize("rule", ["adamw", "adafactor"])
def test_training_a_model_matches_galore_torch(original, rule, proj_type):
    cls, options = RULES[rule]
    models = small_model(), small_model()
    for model, build in zip(models, (cls, original[cls]), strict=True):
        projected = {"rank": 2, "update_proj_gap": 12, "scale": 0.25, "proj_type": proj_type}
        weights = [model[0].weight, model[2].weight]
        rest = [model[0].bias, model[2].bias, *model[4].parameters()]
        optimizer = build([{"params": weights, **projected}, {"params": rest}], **options)
        train(model, optimizer, range(50))
    torch.testing.assert_close(*(m.state_dict() for m in models), rtol=0, atol=1e-5)


def test_a_rank_above_the_matrix_s_own_is_capped_as_in_galore_torch(original):
    projection = {"rank": 100, "update_proj_gap": 7, "scale": 1.0, "proj_type": "std"}
    ours, theirs = (
        random_steps(c, ADAMW, projection) for c in (GaLoreAdamW, original[GaLoreAdamW])
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("shape", [(4, 9), (9, 4)])
def test_reverse_std_at_full_rank_follows_the_closed_form(shape):
    """galore-torch guesses the way back from the projected shape, and crashes on the wide one."""
    torch.manual_seed(0)
    param = nn.Parameter(torch.zeros(shape, dtype=torch.float64))
    param.grad = grad = torch.randn_like(param)
    GaLoreAdamW([param], lr=0.1, eps=1e-3, rank=9, scale=0.5, proj_type="reverse_std").step()
    left, _, right = torch.linalg.svd(grad, full_matrices=False)
    wide = shape[0] < shape[1]
    small = grad @ right.T if wide else left.T @ grad
    first_step = small / (small.abs() + 1e-3 / 0.001**0.5)
    expected = -0.1 * 0.5 * (first_step @ right if wide else left @ first_step)
    torch.testing.assert_close(param.detach(), expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("rows", [2047, 2048])
def test_8bit_is_bitsandbytes_on_the_projected_gradient(rows):
    bnb = pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)
    start, plain_start = torch.randn(rows, 6), torch.randn(2 * rows)
    weight, plain, twin = (nn.Parameter(t.clone()) for t in (start, plain_start, plain_start))
    group = {"params": [weight], "rank": 2, "update_proj_gap": 3, "scale": 0.25}
    ours = GaLoreAdamW8bit([group, {"params": [plain]}], lr=0.01, weight_decay=0.1)
    small = nn.Parameter(torch.zeros(rows, 2))
    groups = [{"params": [small], "weight_decay": 0.0}, {"params": [twin]}]
    theirs = bnb.optim.AdamW8bit(groups, lr=0.01, weight_decay=0.1)
    expected = start.clone()
    for step in range(7):
        weight.grad, plain.grad = torch.randn(rows, 6), torch.randn(2 * rows)
        if step % 3 == 0:
            basis = torch.linalg.svd(weight.grad, full_matrices=False).Vh[:2]
        small.detach().zero_()
        small.grad, twin.grad = weight.grad @ basis.T, plain.grad.clone()
        ours.step()
        theirs.step()
        expected = (expected + 0.25 * small.detach() @ basis) * (1 - 0.01 * 0.1)
    torch.testing.assert_close(weight.detach(), expected, rtol=0, atol=1e-5)
    assert torch.equal(plain, twin)
    dtype = torch.uint8 if rows == 2048 else torch.float32
    assert ours.state[weight]["exp_avg"].dtype == theirs.state[small]["state1"].dtype == dtype
