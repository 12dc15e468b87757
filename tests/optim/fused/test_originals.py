"""Given the same gradients, the fused three follow the libraries that they replace."""

import logging

import pytest
import torch
from dadaptation import DAdaptAdam
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from support.fused import assert_identical, build, parameters, snapshot, train

from optlab.optim.fused import FusedDAdaptAdam, FusedProdigy, FusedScheduleFreeAdamW

SHAPES = [(30, 10), (7,), (130,)]
PRODIGY, DADAPT = (FusedProdigy, Prodigy), (FusedDAdaptAdam, DAdaptAdam)
SCHEDULE_FREE = FusedScheduleFreeAdamW, AdamWScheduleFree


def follow(classes, options, second_group, steps=200):
    sets = parameters(SHAPES), parameters(SHAPES)
    optimizers = [
        cls([{"params": params[:2]}, {"params": params[2:], **second_group}], **options)
        for cls, params in zip(classes, sets, strict=True)
    ]
    schedulers = [torch.optim.lr_scheduler.LinearLR(o, 0.1, total_iters=20) for o in optimizers]
    generator = torch.Generator().manual_seed(1)
    for optimizer in optimizers:
        getattr(optimizer, "train", lambda: None)()
    for step in range(steps):
        for i, (ours, theirs) in enumerate(zip(*sets, strict=True)):
            grad = theirs.detach() - 0.5 + 0.3 * torch.randn(ours.shape, generator=generator)
            absent = i == 1 and step % 3 == 0
            ours.grad, theirs.grad = (None, None) if absent else (grad, grad.clone())
        for stepper in optimizers + schedulers:
            stepper.step()
    return optimizers, sets


@pytest.mark.parametrize(
    ("classes", "options", "second_group"),
    [
        (PRODIGY, {}, {}),
        (PRODIGY, {"weight_decay": 0.1, "use_bias_correction": True, "d_coef": 0.5}, {"eps": 0.1}),
        (PRODIGY, {"weight_decay": 0.1, "decouple": False, "safeguard_warmup": True}, {}),
        (PRODIGY, {"slice_p": 11, "beta3": 0.9, "growth_rate": 1.1, "d0": 1e-5}, {"lr": 0.0}),
        (PRODIGY, {"betas": (0.0, 0.99)}, {"slice_p": 2}),
        (DADAPT, {}, {}),
        (DADAPT, {"weight_decay": 0.1, "decouple": True}, {"layer_scale": 0.5}),
        (DADAPT, {"weight_decay": 0.1, "use_bias_correction": True}, {"lr": 0.0}),
        (DADAPT, {"growth_rate": 1.1, "betas": (0.5, 0.9)}, {"eps": 0.1}),
        (SCHEDULE_FREE, {}, {}),
        (SCHEDULE_FREE, {"lr": 0.05, "warmup_steps": 30, "weight_decay": 0.1}, {"lr": 0.01}),
        (SCHEDULE_FREE, {"r": 0.5, "weight_lr_power": 1.0, "betas": (0.95, 0.9)}, {"lr": 0.0}),
    ],
)
def test_follows_the_original_for_200_steps(classes, options, second_group):
    (ours, theirs), sets = follow(classes, options, second_group)
    torch.testing.assert_close(*sets, rtol=0, atol=1e-4)
    assert (sets[1][0] - parameters(SHAPES)[0]).abs().max() > 0.1
    for mine, original in zip(ours.param_groups, theirs.param_groups, strict=True):
        for key in {"d", "d_max", "k", "weight_sum", "scheduled_lr", "lr_max"} & set(original):
            assert mine[key] == pytest.approx(original[key], rel=1e-4)
    if hasattr(ours, "eval"):
        ours.eval()
        theirs.eval()
        torch.testing.assert_close(*sets, rtol=0, atol=1e-4)


@pytest.mark.parametrize("cls", [FusedProdigy, FusedDAdaptAdam])
def test_zero_gradients_are_no_progress(cls):
    (param,) = parameters([(5,)])
    optimizer = cls([param])
    param.grad = torch.zeros(5)
    optimizer.step()
    assert (optimizer.param_groups[0]["k"], optimizer.param_groups[0]["d"]) == (0, 1e-6)
    assert torch.equal(param, parameters([(5,)])[0])


@pytest.mark.parametrize("cls", [FusedProdigy, FusedDAdaptAdam])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_d_grows_on_half_precision_weights(cls, dtype):
    param = torch.nn.Parameter(torch.ones(4096, dtype=dtype))
    optimizer = cls([param])
    for _ in range(100):
        param.grad = 2 * param.detach()
        optimizer.step()
    assert optimizer.param_groups[0]["d"] > 0.01
    assert param.float().abs().mean() < 0.2


@pytest.mark.parametrize("cls", [FusedProdigy, FusedDAdaptAdam])
def test_groups_with_different_rates_are_refused(cls):
    params = parameters([(5,), (5,)])
    optimizer = cls([{"params": params[:1]}, {"params": params[1:], "lr": 0.5}])
    with pytest.raises(RuntimeError, match="same lr"):
        train(optimizer, params, [0])


def test_log_every_logs_d(caplog):
    params = parameters([(5,)])
    with caplog.at_level(logging.INFO, logger="optlab"):
        train(FusedDAdaptAdam(params, log_every=2), params, range(5))
    assert len(caplog.messages) == 3


def test_schedule_free_steps_only_in_train_mode():
    params = parameters([(5,)])
    with pytest.raises(RuntimeError, match=r"optimizer\.train\(\)"):
        train(FusedScheduleFreeAdamW(params), params, [0])


def test_evaluating_leaves_half_precision_training_as_it_was():
    params = parameters([(500,)], torch.bfloat16)
    optimizer = build("schedule-free", params, lr=0.1)
    train(optimizer, params, range(20))
    before = snapshot(optimizer)
    optimizer.eval()
    assert not torch.equal(params[0], before["weights 0"])
    optimizer.train()
    assert_identical(snapshot(optimizer), before)

    optimizer.eval()
    params[0].detach().fill_(100)
    optimizer.train()
    assert params[0].min() > 80
