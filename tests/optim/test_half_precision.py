"""Scaling, clipping and overflow, for MasterWeights and MemoryEfficientFP16 alike."""

import math
import warnings
from functools import partial

import bitsandbytes as bnb
import pytest
import torch
from support.wrapped import linear_loss, scaler, through_a_file, update, weight
from torch.optim import SGD, AdamW

from optlab.nn import convert_embedding
from optlab.optim import DynamicLossScaler, MasterWeights, MemoryEfficientFP16
from optlab.optim.galore.int8_tensor import Int8Weight

pytestmark = pytest.mark.filterwarnings("ignore:These gradients did not come")
sgd = partial(SGD, lr=1.0)


@pytest.fixture(
    params=[MasterWeights, partial(MasterWeights, flatten=True), MemoryEfficientFP16],
    ids=["master", "flat", "lean"],
)
def wrap(request):
    return request.param


@pytest.fixture
def pair(wrap):
    """Two zeros under SGD at lr 1, so that the weight becomes minus the gradient that was used."""
    param = weight([0.0, 0.0])
    return param, wrap([param], sgd, scaler(1024))


def test_adam_on_fp16_stays_finite(wrap):
    bare, wrapped = weight([1.0, 1.0]), weight([1.0, 1.0])
    update(AdamW([bare]), linear_loss(bare, [0, 1e-3]))
    update(wrap([wrapped], AdamW), linear_loss(wrapped, [0, 1e-3]))
    assert not bare.isfinite().any()
    assert wrapped.tolist() == pytest.approx([1.0, 0.999], abs=3e-4)


def test_tiny_fp32_state_survives_loading(wrap):
    param = weight([1.0])
    optimizer, resumed = wrap([param], AdamW), wrap([weight([1.0])], AdamW)
    update(optimizer, linear_loss(param, [2**-12]))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    (state,) = resumed.state.values()
    assert state["exp_avg_sq"].dtype == torch.float32
    assert state["exp_avg_sq"].item() == pytest.approx(1e-3 * 2**-24, rel=1e-5)


def test_the_scale_saves_gradients_that_would_underflow(wrap):
    moved = []
    for scale in None, scaler(2.0**15):
        param = weight([0.0])
        update(wrap([param], partial(SGD, lr=2.0**30), scale), linear_loss(param, [2**-30]))
        moved.append(param.item())
    assert moved == [0, -1]


def test_the_first_step_is_unscaled_without_zero_grad(pair):
    param, optimizer = pair
    optimizer.backward(linear_loss(param, [1, 2]))
    assert param.grad.tolist() == [1024, 2048]
    optimizer.step()
    assert param.tolist() == [-1, -2]
    assert param.grad is None


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("bad", [math.inf, math.nan, 1e6])
def test_overflow_skips_the_update_and_the_schedule(wrap, clip, bad):
    param = weight([0.0, 0.0])
    optimizer = wrap([param], AdamW, DynamicLossScaler(1024))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    for attempt in range(1, 11):
        before = param.clone()
        optimizer.backward(linear_loss(param, [1, bad if attempt in (1, 2, 5) else 1]))
        if clip:
            optimizer.clip_grad_norm(1.0)
        optimizer.step()
        assert optimizer.step_skipped == (attempt in (1, 2, 5)) == torch.equal(param, before)
        if not optimizer.step_skipped:
            scheduler.step()
    (state,) = optimizer.state.values()
    assert (state["step"], scheduler.last_epoch, optimizer.skipped_steps) == (7, 7, 3)
    assert optimizer.scaler.loss_scale == 128

    resumed = wrap([param], AdamW, DynamicLossScaler(1024))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert (vars(resumed.scaler), resumed.skipped_steps) == (vars(optimizer.scaler), 3)


def test_overflow_is_caught_without_a_scaler_and_after_clipping(wrap):
    param = weight([0.0], torch.bfloat16)
    optimizer = wrap([param], sgd)
    optimizer.backward(linear_loss(param, [1]))
    optimizer.clip_grad_norm(10)
    param.grad.fill_(math.inf)
    optimizer.step()
    assert (optimizer.step_skipped, param.item()) == (True, 0)


def test_endless_overflow_is_fatal(wrap):
    param = weight([0.0])
    optimizer = wrap([param], sgd, DynamicLossScaler(4, min_loss_scale=1))
    update(optimizer, linear_loss(param, [math.nan]))
    with pytest.raises(FloatingPointError):
        update(optimizer, linear_loss(param, [math.nan]))
    assert param.item() == 0


@pytest.mark.parametrize("scale", [1, 1024, 2**15])
def test_clipping_sees_true_gradients(wrap, scale):
    param = weight([0.0] * 4)
    optimizer = wrap([param], sgd, scaler(scale))
    optimizer.backward(linear_loss(param, [1, 1, 1, 1]))
    assert optimizer.clip_grad_norm(0).item() == 2
    assert optimizer.clip_grad_norm(1.0).item() == 2
    assert optimizer.clip_grad_norm(5.0).item() == pytest.approx(1)
    optimizer.step()
    assert param.tolist() == [-0.5] * 4


def test_multiply_grads_is_deferred_to_fp32(wrap):
    param = weight([0.0])
    optimizer = wrap([param], partial(SGD, lr=2.0**30))
    optimizer.backward(linear_loss(param, [1]))
    optimizer.multiply_grads(2**-15)
    optimizer.multiply_grads(torch.tensor(2**-15))
    assert param.grad.item() == 1
    assert optimizer.clip_grad_norm(1).item() == 2**-30
    optimizer.step()
    assert param.item() == -1


def test_a_factor_applies_to_the_gradients_so_far_and_only_once(pair):
    param, optimizer = pair
    optimizer.backward(linear_loss(param, [4, 0]))
    optimizer.multiply_grads(0.25)
    optimizer.backward(linear_loss(param, [0, 2]))
    optimizer.step()
    assert param.tolist() == [-1, -2]
    update(optimizer, linear_loss(param, [1, 1]))
    assert param.tolist() == [-2, -3]


def test_the_norm_hook_decides_clipping_and_skipping(wrap):
    param, other_rank = weight([0.0]), torch.tensor(4.0)
    optimizer = wrap([param], sgd, scaler(), aggregate_norm=lambda norm: norm.hypot(other_rank))
    optimizer.backward(linear_loss(param, [3]))
    assert optimizer.clip_grad_norm(0, aggregate_norm=lambda norm: 2 * norm).item() == 6
    assert optimizer.clip_grad_norm(2.5).item() == 5
    optimizer.step()
    assert param.item() == -1.5
    other_rank.fill_(math.inf)
    update(optimizer, linear_loss(param, [3]))
    assert (optimizer.step_skipped, param.item()) == (True, -1.5)


def test_the_callers_own_backward_is_not_unscaled(pair):
    param, optimizer = pair
    update(optimizer, linear_loss(param, [1, 1]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            param.grad = None
            linear_loss(param, [1, 2]).backward()
            optimizer.step()
    assert param.tolist() == [-3, -5]
    assert ["count as unscaled" in str(each.message) for each in caught] == [True]


def test_gradients_dropped_by_the_model_take_their_scale_and_clipping_along(pair):
    param, optimizer = pair
    optimizer.backward(linear_loss(param, [30, 40]))
    optimizer.clip_grad_norm(1.0)
    param.grad = None
    linear_loss(param, [1, 2]).backward()
    optimizer.step()
    assert param.tolist() == [-1, -2]


def test_scaled_and_unscaled_gradients_never_mix_silently(pair):
    param, optimizer = pair
    linear_loss(param, [1, 0]).backward()
    optimizer.backward(linear_loss(param, [0, 2]))
    optimizer.step()
    assert param.tolist() == [-1, -2]
    optimizer.backward(linear_loss(param, [1, 1]))
    with pytest.raises(RuntimeError, match=r"optimizer\.backward\(loss\) throughout"):
        linear_loss(param, [1, 1]).backward()


def test_a_mixed_model_follows_fp32(wrap):
    dtypes = torch.float16, torch.float32, torch.bfloat16, torch.float64
    params = [weight([0.0, 0.0], dtype) for dtype in dtypes]
    optimizer = wrap(params, sgd, scaler())
    optimizer.backward(sum(linear_loss(param, [3, 4]) for param in params))
    assert optimizer.clip_grad_norm(5).item() == 10
    optimizer.step()
    for param, dtype in zip(params, dtypes, strict=True):
        assert param.dtype == dtype
        assert param.tolist() == pytest.approx([-1.5, -2])


def test_sparse_gradients(wrap):
    table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1).half(), freeze=False, sparse=True)
    optimizer = wrap(table.parameters(), sgd, scaler())
    optimizer.backward(table(torch.tensor([1, 1])).sum())
    assert optimizer.clip_grad_norm(0).item() == 2
    optimizer.step()
    assert table.weight.flatten().tolist() == [0, -2, 0]


def test_invalid_options_are_named(wrap, pair):
    with pytest.raises(ValueError, match="scaler must be"):
        wrap([weight([0.0])], sgd, torch.amp.GradScaler("cpu"))
    with pytest.raises(ValueError, match="aggregate_norm"):
        wrap([weight([0.0])], sgd, aggregate_norm=True)
    with pytest.raises(ValueError, match="max_norm"):
        pair[1].clip_grad_norm(-1)


@pytest.mark.gpu
def test_parameters_on_two_devices(wrap):
    params = [weight(torch.zeros(2, device=device)) for device in ("cuda", "cpu")]
    optimizer = wrap(params, sgd, scaler())
    optimizer.backward(sum(param.float().sum().cpu() for param in params))
    assert optimizer.clip_grad_norm(1).item() == 2
    optimizer.step()
    assert [param.tolist() for param in params] == [[-0.5, -0.5]] * 2


@pytest.mark.parametrize("wrap", [MasterWeights, MemoryEfficientFP16])
def test_an_embeddings_request_for_32bit_state_reaches_its_copy(wrap):
    table = convert_embedding(torch.nn.Embedding(64, 64), "bnb-embedding").half()
    params = [table.weight, weight(torch.ones(4096))]
    optimizer = wrap(params, bnb.optim.AdamW8bit)
    update(optimizer, sum(param.sum() for param in params))
    assert [optimizer.state[p]["state1"].dtype for p in params] == [torch.float32, torch.uint8]


@pytest.mark.parametrize("wrap", [MasterWeights, MemoryEfficientFP16])
def test_int8_weights_are_refused(wrap):
    packed = torch.nn.Parameter(Int8Weight.from_float(torch.ones(8, 8).half(), 64))
    with pytest.raises(ValueError, match="quantized weight"):
        wrap([packed], AdamW)
