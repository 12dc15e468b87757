"""GaLore in the loops that people use: under our wrappers, with schedulers, and in Trainer."""

from functools import partial

import pytest
import torch
from support.galore import OPTIMIZERS, assert_identical, loss_at, small_model, through_file, train
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR

from optlab.optim import DynamicLossScaler, InBackward, MasterWeights, MemoryEfficientFP16
from optlab.optim.galore import (
    GaLoreAdafactor,
    GaLoreAdamW,
    GaLoreAdamW8bit,
    QGaLoreAdamW8bit,
    galore_param_groups,
)
from optlab.testing import state_bytes

WRAPPERS = {
    "alone": (torch.float32, lambda groups, make: make(groups)),
    "in-backward": (torch.float32, InBackward),
    "master": (torch.bfloat16, MasterWeights),
    "lean": (torch.float16, lambda *args: MemoryEfficientFP16(*args, DynamicLossScaler(128))),
}


def warm_up(optimizer):
    return LambdaLR(optimizer, lambda step: min(step / 2, (12 - step) / 10))


def projections(wrapper):
    return [each for inner in wrapper.inner_optimizers() for each in inner.projections()]


@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_a_plain_loop_with_a_scheduler_learns(cls):
    model = small_model()
    groups = galore_param_groups(model, 2, update_proj_gap=10, int8_weights=cls is QGaLoreAdamW8bit)
    # Only the projected weights train, so that nothing else can lower the loss.
    optimizer = cls(groups[:1], lr=0.3 if cls is GaLoreAdafactor else 0.05)
    losses = train(model, optimizer, [0] * 40, CosineAnnealingLR(optimizer, 40))
    assert losses[-1] < 0.5 * losses[0]
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0)


@pytest.mark.parametrize("svd", ["exact", "randomized"])
@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_stepping_in_backward_keeps_the_schedule_the_refreshes_and_the_weights(cls, svd):
    models, runs = (small_model(), small_model()), []
    make = partial(cls, lr=0.005, update_proj_gap=3, svd=svd)
    for model, wrapper in zip(models, ("alone", "in-backward"), strict=True):
        groups = galore_param_groups(model, 2, int8_weights=cls is QGaLoreAdamW8bit)
        optimizer = WRAPPERS[wrapper][1](groups, make)
        scheduler, rates = warm_up(optimizer), []
        for step in range(12):
            train(model, optimizer, [step], scheduler)
            rates.append(scheduler.get_last_lr()[0])
        assert rates[:2] == [0.0025, 0.005]
        runs.append(optimizer)
    assert projections(runs[1]) == runs[0].projections()
    assert [each.refreshes for each in runs[0].projections()] == [4, 4]
    assert_identical(*(model.state_dict() for model in models))


def test_stepping_in_backward_logs_the_lr_that_it_uses():
    model, used = small_model(), []
    optimizer = InBackward(galore_param_groups(model, 2), partial(GaLoreAdamW, lr=8e-6))
    for inner in optimizer.inner_optimizers():
        inner.register_step_pre_hook(lambda each, *_: used.append(each.param_groups[0]["lr"]))
    scheduler = warm_up(optimizer)
    for step, expected in enumerate([0, 4e-6, 8e-6]):
        used.clear()
        assert scheduler.get_last_lr()[0] == expected
        train(model, optimizer, [step], scheduler)
        assert used == [expected] * 6


def test_stepping_in_backward_refuses_accumulation():
    model = small_model()
    optimizer = InBackward(galore_param_groups(model, 2), GaLoreAdamW)
    loss_at(model, 0).backward()
    with pytest.raises(RuntimeError, match="accumulate"):
        loss_at(model, 1).backward()
    assert [each.steps for each in projections(optimizer)] == [1, 1]


@pytest.mark.parametrize("wrapper", ["in-backward", "master", "lean"])
@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_resume_inside_a_wrapper(cls, wrapper):
    dtype, wrap = WRAPPERS[wrapper]

    def start(seed):
        model = small_model(seed, dtype)
        int8 = cls is QGaLoreAdamW8bit and wrapper == "in-backward"
        groups = galore_param_groups(model, 2, update_proj_gap=4, int8_weights=int8)
        return model, wrap(groups, partial(cls, lr=0.01, svd="randomized"))

    model, optimizer = start(0)
    train(model, optimizer, range(3))
    saved = through_file((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, range(3, 9))
    resumed, successor = start(1)
    resumed.load_state_dict(saved[0])
    successor.load_state_dict(saved[1])
    train(resumed, successor, range(3, 9))
    assert_identical(resumed.state_dict(), model.state_dict())
    assert_identical(successor.state_dict(), optimizer.state_dict())
    assert [(each.rank, each.refreshes) for each in projections(successor)] == [(2, 3)] * 2


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_8bit_state_on_both_sides_of_the_threshold_resumes(wrapper):
    dtype, wrap = WRAPPERS[wrapper]

    def start():
        params = [nn.Parameter(torch.ones(rows, 3, dtype=dtype)) for rows in (4095, 4096)]
        return params, wrap(params, partial(GaLoreAdamW8bit, lr=0.01, rank=1))

    def step(params, optimizer):
        loss = sum((p.float().view(-1) * torch.arange(p.numel()).cos()).sum() for p in params)
        getattr(optimizer, "backward", torch.Tensor.backward)(loss / 100)
        optimizer.step()
        optimizer.zero_grad()

    (params, optimizer), (twins, successor) = start(), start()
    for _ in range(3):
        step(params, optimizer)
    for param, twin in zip(params, twins, strict=True):
        twin.detach().copy_(param.detach())
    successor.load_state_dict(through_file(optimizer.state_dict()))
    assert [successor.state[twin]["exp_avg"].dtype for twin in twins] == [
        torch.float32,
        torch.uint8,
    ]
    assert state_bytes(successor) == state_bytes(optimizer)
    step(params, optimizer)
    step(twins, successor)
    assert_identical(twins, params)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("wrap", [MasterWeights, MemoryEfficientFP16])
def test_an_overflow_on_a_refresh_step_never_reaches_the_svd(wrap, bad):
    model, scaler = small_model(dtype=torch.float16), DynamicLossScaler(128)
    optimizer = wrap(galore_param_groups(model, 2, update_proj_gap=2), GaLoreAdamW, scaler)
    train(model, optimizer, range(2))
    before = through_file((model.state_dict(), list(optimizer.state.values())))
    optimizer.zero_grad()
    optimizer.backward(loss_at(model, 2))
    model[2].weight.grad[0, 0] = bad
    optimizer.step()
    assert_identical((model.state_dict(), list(optimizer.state.values())), before)
    train(model, optimizer, [2])
    assert [(each.steps, each.refreshes) for each in projections(optimizer)] == [(3, 2)] * 2


@pytest.mark.parametrize("wrap", [MasterWeights, MemoryEfficientFP16])
def test_int8_weights_refuse_an_fp32_stand_in(wrap):
    groups = galore_param_groups(small_model(dtype=torch.bfloat16), 2, int8_weights=True)
    with pytest.raises(ValueError, match="quantized weight"):
        wrap(groups, QGaLoreAdamW8bit)


def test_flat_master_weights_are_refused():
    params = small_model(dtype=torch.bfloat16).parameters()
    with pytest.raises(ValueError, match="flatten"):
        MasterWeights(params, partial(GaLoreAdamW, rank=2), flatten=True)


@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_trainer_trains_saves_and_resumes(cls, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    tokens = torch.arange(8).repeat(4, 1)

    def run(seed, **resume):
        torch.manual_seed(seed)
        sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 8, "vocab_size": 8}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        int8 = cls is QGaLoreAdamW8bit
        optimizer = cls(
            galore_param_groups(model, 2, update_proj_gap=2, int8_weights=int8), lr=0.02
        )
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=6,
            save_steps=3,
            logging_steps=1,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in tokens]
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, optimizers=(optimizer, None)
        )
        trainer.train(**resume)
        return model, optimizer, trainer.state.log_history

    model, optimizer, history = run(0)
    assert history[5]["loss"] < history[0]["loss"]
    assert [(each.steps, each.refreshes) for each in optimizer.projections()] == [(6, 3)] * 4
    resumed, _, _ = run(1, resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_identical(resumed.state_dict(), model.state_dict())
