from functools import partial

import pytest
import torch
from dadaptation import DAdaptAdaGrad, DAdaptAdam, DAdaptSGD
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from support.wrapped import assert_same, linear_loss, mlp, mlp_loss, update, weight
from torch.optim import AdamW

from optlab.optim import MemoryEfficientFP16


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_it_equals_fp32_adamw_rounded_after_every_step(dtype):
    model = mlp(dtype)
    copies = [param.detach().float() for param in model.parameters()]
    optimizer, reference = MemoryEfficientFP16(model.parameters(), AdamW), AdamW(copies)
    for step in range(10):
        update(optimizer, mlp_loss(model, step))
        for copy, param in zip(copies, model.parameters(), strict=True):
            copy.grad = param.grad.float()
        reference.step()
        for copy in copies:
            copy.copy_(copy.to(dtype))
    assert_same(model.parameters(), [copy.to(dtype) for copy in copies])
    for copy, param in zip(copies, model.parameters(), strict=True):
        assert_same(optimizer.state[param].values(), reference.state[copy].values())


def test_one_tensor_at_most_is_in_fp32_at_any_time():
    def wide_bytes():
        held = [each.param_groups[0]["params"][0] for each in optimizer.inner_optimizers()]
        tensors = held + [param.grad for param in held if param.grad is not None]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    params = [weight(torch.ones(1000)) for _ in range(5)]
    optimizer, during = MemoryEfficientFP16(params, AdamW), []
    for each in optimizer.inner_optimizers():
        each.register_step_post_hook(lambda *_: during.append(wide_bytes()))
    assert wide_bytes() == 5 * 4
    update(optimizer, sum(param.sum() for param in params))
    assert during == [2 * 4000 + 4 * 4] * 5
    assert wide_bytes() == 5 * 4


def test_schedule_free_evaluates_the_averaged_weights():
    make = partial(AdamWScheduleFree, lr=0.05)
    param, plain = weight([1.0]), weight([1.0], torch.float32)
    for optimizer, its in (MemoryEfficientFP16([param], make), param), (make([plain]), plain):
        optimizer.train()
        for _ in range(10):
            update(optimizer, linear_loss(its, [1]))
        training = its.item()
        optimizer.eval()
        assert its.item() > training + 0.01
    assert param.item() == pytest.approx(plain.item(), abs=2e-3)


class OptsOut(AdamW):
    supports_memory_efficient_fp16 = False


@pytest.mark.parametrize("make", [Prodigy, DAdaptAdam, DAdaptSGD, DAdaptAdaGrad, OptsOut])
def test_optimizers_that_need_the_whole_model_in_fp32_are_refused(make):
    with pytest.raises(ValueError, match=f"{make.__name__}.*Use MasterWeights"):
        MemoryEfficientFP16(mlp().half().parameters(), make)
