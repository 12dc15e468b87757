"""Huge gradients, rare gradients, freed storage and channels-last filters."""

import pytest
import torch
from support.fused import (
    CPU_BACKENDS,
    DTYPES,
    SIX,
    VARIANTS,
    assert_agrees,
    assert_identical,
    build,
    filter_outcome,
    parameters,
    require_backend,
    snapshot,
    train,
    with_extreme_gradients,
)
from torch import nn
from torch.profiler import ProfilerActivity, profile

from optlab.optim import CompactAdamW, CompactLion, CompactMuon, CompactSGD

LARGEST = torch.finfo(torch.float32).max


def after_a_spike(make, size, where=0, dtype=torch.float32, steps=30):
    param = nn.Parameter(torch.zeros(2, 128, dtype=dtype))
    optimizer = make([param])
    for step in range(steps):
        param.grad = torch.ones_like(param)
        param.grad[0, where] = size if step in (5, 6) else 1
        optimizer.step()
    return param.detach().float()


@pytest.mark.parametrize("size", [1e21, -1e30, LARGEST])
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.0)])
@pytest.mark.parametrize("bits", [8, 4])
def test_adamw_survives_a_gradient_whose_square_overflows(bits, betas, size):
    ours = after_a_spike(lambda p: CompactAdamW(p, betas=betas, state_bits=bits), size)
    unharmed = after_a_spike(lambda p: torch.optim.AdamW(p, betas=betas), 1)
    assert ours[0, 0].abs() < 1.5 * unharmed[0, 0].abs()
    torch.testing.assert_close(ours[:, 1:], unharmed[:, 1:], rtol=0.05, atol=0)


@pytest.mark.parametrize("size", [1e19, 3e20, 5.8e20, 1e21, LARGEST])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_whole_block_of_huge_gradients_moves_no_further_than_adam_can(bits, size):
    ours = after_a_spike(lambda p: CompactAdamW(p, state_bits=bits), size, slice(None))
    assert ours.abs().max() < 30 * 1.1e-3


@pytest.mark.parametrize("bits", [8, 4])
def test_the_largest_momentum_is_decoded_without_overflow(bits):
    lion = after_a_spike(lambda p: CompactLion(p, betas=(0.9, 0), state_bits=bits), LARGEST)
    torch.testing.assert_close(lion, torch.full_like(lion, -30e-4))
    # This momentum itself overflows, in torch too. That must not reach the other weights.
    sgd = after_a_spike(lambda p: CompactSGD(p, momentum=0.9, state_bits=bits), LARGEST)
    assert sgd[:, 1:].abs().max() < 1


def test_a_huge_momentum_does_not_leak_into_its_block():
    param = nn.Parameter(torch.zeros(4096, 128))
    optimizer = CompactSGD([param], momentum=0.9)
    param.grad = torch.ones_like(param)
    param.grad[:, 0] = 1e21
    optimizer.step()
    assert optimizer.moments(param)["momentum_buffer"][:, 1:].max() <= 1


@pytest.mark.parametrize("size", [1e21, 1e30])
@pytest.mark.parametrize("name", ["prodigy", "dadapt", "schedule-free", "muon"])
def test_the_other_optimizers_make_no_nan_of_a_huge_gradient(name, size):
    def make(params):
        if name == "muon":
            return CompactMuon(params)
        return build(name, params, **{} if name == "schedule-free" else {"d0": 1e-6})

    assert after_a_spike(make, size).isfinite().all()


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("name", ["adamw", "adamw-4bit", "lion", "lion-4bit", "sgd"])
def test_back_ends_agree_on_huge_tiny_and_missing_gradients(name, backend):
    require_backend(backend)
    assert_identical(with_extreme_gradients(name, backend), with_extreme_gradients(name, "torch"))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("busy", [True, False], ids=["among busy weights", "in an idle block"])
def test_lion_keeps_moving_a_weight_after_its_last_gradient(bits, busy):
    param = nn.Parameter(torch.zeros(128))
    optimizer = CompactLion([param], lr=1, betas=(0.9, 0.9), state_bits=bits)
    for step in range(600):
        param.grad = torch.full((128,), float(busy))
        param.grad[:3] = torch.tensor([8.0, -8.0, 0.0]) * (step == 0)
        optimizer.step()
    assert param[:3].tolist() == [-600, 600, 0]


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.05), (4, 0.3)])
def test_lion_moves_rarely_updated_weights_as_far_as_in_float64(bits, tolerance):
    generator = torch.Generator().manual_seed(0)
    param, rate = nn.Parameter(torch.zeros(1024)), torch.tensor([1, 2e-3]).repeat(512)
    optimizer = CompactLion([param], lr=1, state_bits=bits)
    expected, momentum = torch.zeros(2, 1024, dtype=torch.float64)
    for _ in range(3000):
        present = torch.rand(1024, generator=generator) < rate
        param.grad = present * (torch.randn(1024, generator=generator) + 0.5)
        optimizer.step()
        expected -= (0.9 * momentum + 0.1 * param.grad).sign()
        momentum = 0.99 * momentum + 0.01 * param.grad
    assert param[1::2].mean().item() == pytest.approx(expected[1::2].mean().item(), rel=tolerance)


def test_lion_still_follows_a_gradient_far_below_its_neighbours():
    param = nn.Parameter(torch.zeros(128))
    optimizer = CompactLion([param], lr=1)
    for step in range(40):
        param.grad = torch.ones(128)
        param.grad[0] = 1e-12 if step == 0 else -1e-9
        optimizer.step()
    assert param[0] == 38


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("layout", ["contiguous", "unaligned", "transposed", "strided"])
@pytest.mark.parametrize("name", SIX)
def test_freed_or_shrunk_storage_is_refused_before_any_weight_changes(name, layout, backend):
    params = parameters([(4, 5), (30, 40)], torch.bfloat16, layout)
    groups = [{"params": [param]} for param in params]
    optimizer = build(name, groups, backend=backend, rounding="correction")
    train(optimizer, params, [0], layout)
    before = snapshot(optimizer)
    for tensor in (params[1], params[1].grad, *optimizer.state[params[1]].values()):
        storage = tensor.untyped_storage()
        kept = storage.clone()
        for size in (kept.nbytes() // 2, 0):
            storage.resize_(size)
            with pytest.raises(ValueError, match=f"{type(optimizer).__name__}.*freed"):
                optimizer.step()
        storage.resize_(kept.nbytes()).copy_(kept)
    assert_identical(snapshot(optimizer), before)
    optimizer.step()


@pytest.mark.parametrize("make", [CompactMuon, lambda params: build("prodigy", params)])
def test_freed_weights_are_refused_at_the_first_step(make):
    (param,) = parameters([(300, 300)], layout="unaligned")
    optimizer, param.grad = make([param]), torch.ones(300, 300)
    param.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"a parameter of shape \(300, 300\).*freed"):
        optimizer.step()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", VARIANTS)
def test_channels_last_gives_the_bits_of_contiguous_filters(name, dtype):
    expected = filter_outcome(name, "auto", dtype, weights=False, grads=False)
    for weights, grads in [(True, True), (True, False), (False, True)]:
        assert_agrees(name, filter_outcome(name, "auto", dtype, weights, grads), expected)


@pytest.mark.parametrize("backend", [*CPU_BACKENDS, "torch"])
def test_every_back_end_takes_channels_last(backend):
    require_backend(backend)
    expected = filter_outcome("adamw", "auto", torch.bfloat16, weights=False, grads=False)
    assert_identical(filter_outcome("adamw", backend, torch.bfloat16, True, True), expected)


def test_channels_last_is_not_copied_and_the_layout_may_change():
    require_backend("cpu")
    results = []
    for changes in (True, False):
        (param,) = params = parameters([(8, 16, 3, 3)])
        optimizer = build("adamw", params)
        train(optimizer, params, [0])
        if changes:
            param.data = param.data.contiguous(memory_format=torch.channels_last)
        optimizer.step()
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            optimizer.step()
            torch.empty(100, dtype=torch.uint8)
        assert max(event.cpu_memory_usage for event in profiler.events()) == 100
        if changes:
            param.data = param.data.transpose(0, 1).contiguous().transpose(0, 1)
        optimizer.step()
        results.append(snapshot(optimizer))
    assert_identical(*results)
