"""Moving a run between torch's AdamW or SGD and the compact optimizers."""

import copy

import pytest
import torch
from support.fused import DTYPES, assert_identical, parameters, snapshot, train

from optlab.optim import CompactAdamW, CompactLion, CompactMuon, CompactSGD

SHAPES = [(70, 1000), (), (0,), (3, 5), (7,)]
PAIRS = [
    (torch.optim.AdamW, CompactAdamW, {"betas": (0.8, 0.95), "weight_decay": 0.3}),
    (torch.optim.AdamW, CompactAdamW, {"eps": 0.1, "maximize": True}),
    (torch.optim.Adam, CompactAdamW, {}),
    (torch.optim.SGD, CompactSGD, {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
    (torch.optim.SGD, CompactSGD, {"momentum": 0.8, "nesterov": True, "maximize": True}),
    (torch.optim.SGD, CompactSGD, {}),
]


def grouped(params, **second):
    return [{"params": params[:2]}, {"params": params[2:], **second}]


def started(cls, dtype=torch.float32, **options):
    """The parameters have taken different numbers of steps, and the last none."""
    params = parameters(SHAPES, dtype)
    optimizer = cls(grouped(params, lr=0.03), lr=0.01, **options)
    train(optimizer, params[:2], range(3))
    train(optimizer, params[:-1], range(3, 6))
    return optimizer, params


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


@pytest.mark.parametrize("to_torch", [False, True])
@pytest.mark.parametrize(("theirs", "ours", "options"), PAIRS)
def test_a_run_goes_on_as_if_it_had_not_switched(theirs, ours, options, to_torch, tmp_path):
    if to_torch:
        source, params = started(ours, **options)
    else:
        source, params = started(theirs, **options)
    before, copies = copy.deepcopy(params), copy.deepcopy(params)
    target = (theirs if to_torch else ours)(grouped(copies))
    torch.save(source.torch_state_dict() if to_torch else source.state_dict(), tmp_path / "s.pt")
    load = target.load_state_dict if to_torch else target.load_torch_state_dict
    load(torch.load(tmp_path / "s.pt", weights_only=True))
    assert copies[-1] not in target.state
    train(source, params, range(6, 9))
    train(target, copies, range(6, 9))
    for start, expected, actual in zip(before, params, copies, strict=True):
        assert not start.numel() or error(actual - start, expected - start) < 0.03


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.04), (4, 0.5)])
def test_a_round_trip_keeps_the_groups_the_steps_and_the_moments(dtype, bits, tolerance):
    source, params = started(torch.optim.AdamW, dtype, fused=True)
    torch.optim.lr_scheduler.StepLR(source, 1)
    saved, compact = source.state_dict(), CompactAdamW(grouped(params), state_bits=bits, seed=5)
    untouched = copy.deepcopy(saved)
    compact.load_torch_state_dict(saved)
    assert [(g["state_bits"], g["seed"]) for g in compact.param_groups] == [(bits, 5)] * 2
    back = compact.torch_state_dict()
    assert back["param_groups"] == saved["param_groups"] == untouched["param_groups"]
    assert_identical(saved["state"], untouched["state"])
    assert {i: float(s["step"]) for i, s in back["state"].items()} == {0: 6, 1: 6, 2: 3, 3: 3}
    for name in ("exp_avg", "exp_avg_sq"):
        assert error(back["state"][0][name], saved["state"][0][name]) < tolerance


def test_torch_s_fused_step_gets_moments_with_the_strides_of_channels_last():
    (param,) = parameters([(4, 6, 3, 3)])
    param.data = param.data.contiguous(memory_format=torch.channels_last)
    param.grad = param.detach().clone()
    compact = CompactAdamW([param])
    compact.step()
    moment = compact.torch_state_dict()["state"][0]["exp_avg"]
    assert moment.stride() == param.stride()
    assert error(moment, 0.1 * param.grad) < 0.03


def test_a_second_moment_that_overflowed_in_torch_loads():
    source, params = started(torch.optim.AdamW)
    params[0].grad[0, 0] = 1e30
    source.step()
    compact = CompactAdamW(grouped(params))
    compact.load_torch_state_dict(source.state_dict())
    train(compact, params, range(2))
    assert params[0].isfinite().all()


def saved_by(cls, **options):
    return lambda: started(cls, **options)[0].state_dict()


def edited(change):
    def make():
        saved = started(torch.optim.AdamW)[0].state_dict()
        change(saved)
        return saved

    return make


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (saved_by(torch.optim.AdamW, amsgrad=True), "amsgrad"),
        (saved_by(torch.optim.Adam, weight_decay=0.1), "decoupled_weight_decay"),
        (saved_by(torch.optim.RAdam), "not saved by torch.optim.AdamW"),
        (saved_by(torch.optim.SGD), "no betas"),
        (saved_by(CompactAdamW), "use load_state_dict"),
        (edited(lambda s: s["param_groups"][1].update(differentiable=True)), "differentiable"),
        (edited(lambda s: s["param_groups"].pop()), r"\[2\] parameters"),
        (edited(lambda s: s["state"][3].update(exp_avg=torch.ones(5, 3))), "another model"),
        (edited(lambda s: s["state"][3].pop("exp_avg_sq")), "must hold.*exp_avg_sq"),
        (edited(lambda s: s["state"][3].update(step=-1)), "step"),
        (lambda: {"optimizer": {}}, "expected the state_dict"),
    ],
)
def test_what_has_no_counterpart_is_refused_and_changes_nothing(make, cause):
    optimizer, _ = started(CompactAdamW, eps=0.5)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=cause):
        optimizer.load_torch_state_dict(make())
    assert_identical(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["eps"] == 0.5


@pytest.mark.parametrize("cls", [CompactLion, CompactMuon])
def test_optimizers_that_torch_lacks_say_so(cls):
    optimizer = cls(parameters([(3, 5)]))
    with pytest.raises(ValueError, match=f"{cls.__name__} has no counterpart"):
        optimizer.torch_state_dict()
    with pytest.raises(ValueError, match=f"{cls.__name__} has no counterpart"):
        optimizer.load_torch_state_dict(torch.optim.AdamW(parameters([(3, 5)])).state_dict())
