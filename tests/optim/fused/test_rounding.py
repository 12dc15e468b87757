import pytest
import torch
from support.fused import CPU_BACKENDS, require_backend
from torch import nn

from optlab.optim.fused import CompactAdamW, CompactSGD, rounding

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
BACKENDS = [*CPU_BACKENDS, "torch"]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def stepped(weights, grad, lr, **options):
    param = nn.Parameter(weights.clone())
    param.grad = grad
    optimizer = CompactSGD([param], lr=lr, **options)
    optimizer.step()
    return param.detach(), optimizer.state[param].get("correction")


@pytest.mark.parametrize("backend", BACKENDS)
def test_nearest_is_the_cast_of_torch_for_every_value(dtype, backend):
    require_backend(backend)
    weights = every_value(dtype)
    weights = weights[~weights.isinf()]
    for lr in (2.0**-8, 2.0**-11, 0.7):
        grad = -weights.roll(1)
        expected = (weights.float() - grad.float() * lr).to(dtype)
        actual, _ = stepped(weights, grad, lr, rounding="nearest", backend=backend)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", ["stochastic", "correction"])
def test_a_step_of_zero_changes_no_value(dtype, backend, mode):
    require_backend(backend)
    weights = every_value(dtype)
    weights = weights[~weights.isinf()]
    actual, _ = stepped(weights, torch.zeros_like(weights), 1.0, rounding=mode, backend=backend)
    torch.testing.assert_close(actual, weights, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("start", [1.0, -3.0, 2.0**-20, 0.0])
def test_stochastic_rounding_is_unbiased(dtype, start):
    weights = torch.full((65536,), start, dtype=dtype)
    step = max(abs(start) * 1e-4, 1e-8)
    actual, _ = stepped(weights, -torch.ones_like(weights), step)
    assert len(actual.unique()) == 2
    assert actual.double().mean().item() - start == pytest.approx(step, rel=0.05)


def test_the_correction_term_adds_eight_bits(dtype):
    generator = torch.Generator().manual_seed(0)
    weights, grad = (torch.randn(4096, generator=generator).to(dtype) for _ in range(2))
    exact = weights.float() - grad.float() * 0.01
    actual, correction = stepped(weights, grad, 0.01, rounding="correction")
    ulp = (exact.abs() + torch.finfo(dtype).tiny) * torch.finfo(dtype).eps
    assert ((rounding.widen(actual, correction) - exact).abs() <= ulp / 256).all()
    assert ((actual.float() - exact).abs() <= ulp * 0.505).all()


def test_zeroing_corrected_weights_makes_no_nan(dtype):
    param = nn.Parameter(torch.linspace(1, 2, 256).to(dtype))
    param.grad = torch.ones_like(param)
    optimizer = CompactSGD([param], lr=1e-4, rounding="correction")
    optimizer.step()
    assert (optimizer.state[param]["correction"] < 0).any()
    param.detach().zero_()
    optimizer.step()
    assert param.float().sub(-1e-4).abs().max() < 2e-6


@pytest.mark.parametrize(
    ("mode", "end"), [("stochastic", 0.99), ("correction", 0.99), ("nearest", 1)]
)
def test_updates_below_half_an_ulp_add_up_unless_rounded_to_nearest(dtype, mode, end):
    param = nn.Parameter(torch.ones(4096, dtype=dtype))
    param.grad = torch.full_like(param, 1e-3)
    optimizer = CompactAdamW([param], lr=1e-4, weight_decay=0, rounding=mode)
    for _ in range(100):
        optimizer.step()
    weights = rounding.widen(param.detach(), optimizer.state[param].get("correction"))
    assert weights.mean().item() == pytest.approx(end, abs=2e-4)
