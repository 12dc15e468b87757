"""The compact optimizers against torch's, and against Lion's formula in float64."""

import pytest
import torch
from torch import nn

from optlab.optim.fused import CompactAdamW, CompactLion, CompactSGD


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        (param,), (beta1, beta2) = group["params"], group["betas"]
        momentum = self.state[param].get("exp_avg", torch.zeros_like(param))
        direction = torch.lerp(param.grad, momentum, beta1).sign()
        param -= group["lr"] * (direction + group["weight_decay"] * param)
        self.state[param]["exp_avg"] = torch.lerp(param.grad, momentum, beta2)


def side_by_side(ours, theirs, sizes, steps, own=None, **options):
    """Both on the same gradients. Returns how far each has moved, and the moments of each."""
    generator = torch.Generator().manual_seed(0)
    start, drift = torch.randn(2, len(sizes), generator=generator)
    a, b = nn.Parameter(start.clone()), nn.Parameter(start.double())
    first, second = ours([a], **options, **own or {}), theirs([b], **options)
    for _ in range(steps):
        a.grad = (0.3 * drift + torch.randn(len(sizes), generator=generator)) * sizes
        b.grad = a.grad.double()
        first.step()
        second.step()
    return a.detach().double() - start, b.detach() - start, first.moments(a), second.state[b]


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


CASES = [
    (CompactAdamW, torch.optim.AdamW, {}, 0.04),
    (CompactAdamW, torch.optim.AdamW, {"betas": (0.8, 0.95), "weight_decay": 0.5}, 0.02),
    (CompactAdamW, torch.optim.AdamW, {"betas": (0.0, 0.9), "eps": 0.5, "maximize": True}, 0.02),
    (CompactLion, Lion, {"weight_decay": 0.5}, 0.06),
    (CompactSGD, torch.optim.SGD, {"weight_decay": 0.1}, 1e-5),
    (CompactSGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5, "maximize": True}, 0.01),
    (CompactSGD, torch.optim.SGD, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}, 0.01),
]


@pytest.mark.parametrize(("ours", "theirs", "options", "tolerance"), CASES)
def test_follows_the_full_precision_optimizer(ours, theirs, options, tolerance):
    sizes = torch.ones(2000)
    assert error(*side_by_side(ours, theirs, sizes, 1, lr=0.01, **options)[:2]) < 1e-5
    moved, expected, moments, state = side_by_side(ours, theirs, sizes, 200, lr=0.01, **options)
    assert error(moved, expected) < tolerance
    assert moments.keys() == state.keys() - {"step"}
    for name, moment in moments.items():
        assert error(moment, state[name]) < 0.1


@pytest.mark.parametrize(("bits", "bias", "noise"), [(8, 0.003, 0.04), (4, 0.05, 0.25)])
def test_adamw_takes_steps_of_the_right_size_on_average(bits, bias, noise):
    arguments = CompactAdamW, torch.optim.AdamW, torch.ones(8192), 1000, {"state_bits": bits}
    moved, expected, *_ = side_by_side(*arguments, weight_decay=0)
    assert (moved @ expected / (expected @ expected)).item() == pytest.approx(1, abs=bias)
    assert error(moved, expected) < noise


@pytest.mark.parametrize(("mixed", "tolerance"), [(False, 0.05), (True, 0.2)])
def test_adamw_tracks_gradients_from_1e_minus_12_to_1e4(mixed, tolerance):
    decades = torch.arange(-12, 5)
    decades = decades.repeat(256) if mixed else decades.repeat_interleave(256)
    arguments = CompactAdamW, torch.optim.AdamW, 10.0**decades, 100
    moved, expected, moments, state = side_by_side(*arguments, eps=1e-20, weight_decay=0)
    for decade in decades.unique():
        these = decades == decade
        assert error(moved[these], expected[these]) < tolerance
        rms = moments["exp_avg_sq"][these].sqrt()
        assert error(rms, state["exp_avg_sq"][these].sqrt()) < 1.5 * tolerance


@pytest.mark.parametrize("size", [1e-12, 1e4])
def test_lion_tracks_small_and_large_gradients(size):
    _, _, moments, state = side_by_side(CompactLion, Lion, torch.full((512,), size), 50, lr=0.01)
    assert error(moments["exp_avg"], state["exp_avg"]) < 0.06


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.01), (4, 0.04)])
def test_the_second_moment_decays_by_less_than_a_code_a_step(bits, tolerance):
    """One element of each block keeps its gradient, so the block's range cannot do the decaying."""
    param = nn.Parameter(torch.zeros(64, 128))
    optimizer = CompactAdamW([param], state_bits=bits)
    param.grad = torch.ones_like(param)
    optimizer.step()
    param.grad[:, 1:] = 0
    for _ in range(1000):
        optimizer.step()
    rms = optimizer.moments(param)["exp_avg_sq"][:, 1:].sqrt().mean().item()
    assert rms == pytest.approx((0.001 * 0.999**1000) ** 0.5, rel=tolerance)


def test_a_dying_element_does_not_drown_its_block():
    """With beta1 above sqrt(beta2), m / rms grows without bound where the gradient has died."""
    param = nn.Parameter(torch.zeros(128))
    optimizer = CompactAdamW([param], betas=(0.99, 0.9), weight_decay=0)
    param.grad = torch.ones(128)
    optimizer.step()
    param.grad[0] = 0
    for _ in range(400):
        optimizer.step()
    assert param[1:].detach().sub(-0.401).abs().max() < 0.1


@pytest.mark.parametrize("cls", [CompactAdamW, CompactLion, CompactSGD])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_gradient_shows_in_its_weight_and_stays_in_its_block(cls, dtype, bad):
    param = nn.Parameter(torch.ones(384, dtype=dtype))
    optimizer = cls([param])
    param.grad = torch.ones_like(param)
    param.grad[130] = bad
    optimizer.step()
    optimizer.step()
    assert not param[130].isfinite()
    assert param[:128].isfinite().all()
    assert param[256:].isfinite().all()


def test_zero_gradients_with_zero_eps_move_nothing():
    param = nn.Parameter(torch.ones(5))
    param.grad = torch.zeros(5)
    optimizer = CompactAdamW([param], eps=0, weight_decay=0)
    optimizer.step()
    optimizer.step()
    assert param.tolist() == [1] * 5


def test_bias_correction_follows_each_parameter_s_own_steps():
    early, late = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4))
    optimizer = CompactAdamW([early, late], lr=0.1)
    early.grad = torch.ones(4)
    for _ in range(5):
        optimizer.step()
    assert optimizer.moments(late) == {}
    late.grad = torch.ones(4)
    optimizer.step()
    torch.testing.assert_close(late.detach(), torch.full((4,), -0.1))
    assert [int(optimizer.state[p]["step"]) for p in (early, late)] == [6, 1]
