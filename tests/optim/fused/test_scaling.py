"""Unscaling, clipping and the overflow skip, which all happen inside the kernels."""

import pytest
import torch
from support.fused import SIX, assert_identical, build, parameters, set_gradients, snapshot, train

SHAPES = [(200,), (3, 5)]


@pytest.mark.parametrize("name", SIX)
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_gives_the_unscaled_run_and_skips_overflow(name, backend, unscale_first):
    plain, scaled = parameters(SHAPES), parameters(SHAPES)
    expected, optimizer = build(name, plain, backend=backend), build(name, scaled, backend=backend)
    train(expected, plain, [1, 2, 4])
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(5):
        set_gradients(scaled, step, scale=scaler.scale(torch.ones(())))
        if step in (0, 3):
            scaled[1].grad[0, 0] = torch.inf
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 256
    assert_identical(snapshot(optimizer), snapshot(expected))


@pytest.mark.parametrize("scale", [1, 1024])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("limit", "moved"), [(1.0, 0.5), (5.0, 1.0)])
def test_clipping_comes_after_unscaling(scale, dtype, limit, moved):
    params = [torch.nn.Parameter(torch.zeros(2, dtype=dtype)) for _ in range(2)]
    optimizer = build("sgd-plain", [{"params": [p]} for p in params], lr=1.0, rounding="nearest")
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    scaler.scale(sum(param.float().sum() for param in params)).backward()
    scaler.step(optimizer, max_grad_norm=limit)
    assert optimizer.grad_norm == pytest.approx(2)
    assert torch.cat(params).tolist() == pytest.approx([-moved] * 4, abs=1e-5)
    assert params[0].grad.tolist() == [scale] * 2


@pytest.mark.parametrize("name", SIX)
def test_grad_factor_and_a_tensor_lr_equal_the_plain_step(name):
    plain, scaled = parameters(SHAPES), parameters(SHAPES)
    expected, optimizer = build(name, plain, lr=0.25), build(name, scaled, lr=torch.tensor(0.25))
    train(expected, plain, range(3))
    for step in range(3):
        set_gradients(scaled, step, scale=8.0)
        grads = [param.grad.clone() for param in scaled]
        optimizer.step(grad_factor=torch.tensor(0.125))
        assert_identical([param.grad for param in scaled], grads)
    assert_identical(snapshot(optimizer), snapshot(expected))


def test_a_bad_clip_limit_is_refused():
    with pytest.raises(ValueError, match="max_grad_norm"):
        build("adamw", parameters(SHAPES)).step(max_grad_norm=0)
