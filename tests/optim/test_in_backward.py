from functools import partial

import pytest
import torch
from dadaptation import DAdaptAdaGrad, DAdaptAdam, DAdaptSGD
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from support.wrapped import assert_same, mlp, mlp_loss, scaler, through_a_file, update
from torch import nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.checkpoint import checkpoint

from optlab.optim import GaLoreAdamW, InBackward, MasterWeights


def whole(params, make):
    return make(params)


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (partial(AdamW, lr=0.005), torch.float32),
        (partial(AdamWScheduleFree, lr=0.005), torch.float32),
        (partial(GaLoreAdamW, lr=0.005, rank=2, update_proj_gap=3), torch.float32),
        (
            partial(GaLoreAdamW, lr=0.005, rank=2, update_proj_gap=3, svd="randomized"),
            torch.float32,
        ),
        (partial(MasterWeights, make_optimizer=partial(AdamW, lr=0.005)), torch.bfloat16),
    ],
    ids=["adamw", "schedule-free", "galore", "galore-randomized", "master-weights"],
)
def test_schedule_and_weights_equal_a_single_optimizers(make, dtype):
    weights = []
    for wrap in whole, InBackward:
        model = mlp(dtype)
        optimizer = wrap(model.parameters(), make)
        scheduler, rates = LambdaLR(optimizer, lambda step: min(1, step / 2)), []
        getattr(optimizer, "train", lambda: None)()
        for step in range(12):
            update(optimizer, mlp_loss(model, step))
            scheduler.step()
            rates.append(optimizer.param_groups[0]["lr"])
        getattr(optimizer, "eval", lambda: None)()
        assert rates[:3] == [0.0025, 0.005, 0.005]
        weights.append(model.parameters())
    assert_same(*weights)


def test_each_gradient_is_freed_before_the_next_arrives():
    model, live = mlp(), []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: live.append(sum(p.grad is not None for p in model.parameters()))
        )
    optimizer = InBackward(model.parameters(), AdamW)
    mlp_loss(model).backward()
    assert live == [1] * 6
    assert len(optimizer.state) == 6


def test_the_factory_gets_one_group_with_its_keys_and_offset():
    def make(groups):
        (group,) = groups
        seen.append((len(group["params"]), group.get("tag"), group["param_offset"]))
        return AdamW(groups)

    model, seen = mlp(), []
    groups = [{"params": model[0].parameters(), "tag": "a"}, {"params": model[1].weight}]
    InBackward(groups, make).add_param_group({"params": [model[3].bias], "tag": "b"})
    assert seen == [(1, "a", 0), (1, "a", 1), (1, None, 2), (1, "b", 3)]


def test_tied_weights_get_one_update_from_the_whole_gradient():
    weights = []
    for wrap in whole, InBackward:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5))
        model[2].weight = model[0].weight
        named = model.named_parameters(remove_duplicate=wrap is whole)
        optimizer = wrap(named, AdamW)
        for _ in range(3):
            update(
                optimizer, checkpoint(model, torch.arange(5), use_reentrant=False).square().sum()
            )
        weights.append(model.parameters())
    assert_same(*weights)


def test_a_plain_optimizer_can_load_its_state():
    model, twin = mlp(), mlp()
    optimizer, plain = InBackward(model.parameters(), AdamW), AdamW(twin.parameters())
    update(optimizer, mlp_loss(model))
    twin.load_state_dict(model.state_dict())
    plain.load_state_dict(through_a_file(optimizer.state_dict()))
    update(optimizer, mlp_loss(model, 1))
    update(plain, mlp_loss(twin, 1))
    assert_same(model.parameters(), twin.parameters())


def test_accumulation_is_refused_before_a_second_update():
    model = mlp()
    optimizer = InBackward(model.parameters(), AdamW)
    mlp_loss(model).backward()
    with pytest.raises(RuntimeError, match="cannot accumulate"):
        mlp_loss(model).backward()
    assert {state["step"].item() for state in optimizer.state.values()} == {1}


@pytest.mark.parametrize("make", [Prodigy, DAdaptAdam, DAdaptSGD, DAdaptAdaGrad])
def test_optimizers_that_need_every_gradient_are_refused(make):
    model = mlp()
    with pytest.raises(ValueError, match=f"{make.__name__}, which needs every gradient"):
        InBackward(model.parameters(), make)
    with pytest.raises(ValueError, match="needs every gradient"):
        InBackward(model.parameters(), lambda groups: MasterWeights(groups, make))


def test_clipping_and_loss_scaling_are_refused():
    model = mlp()
    with pytest.raises(ValueError, match="loss scaler"):
        InBackward(model.parameters(), lambda groups: MasterWeights(groups, AdamW, scaler()))
    with pytest.raises(ValueError, match="max_norm"):
        InBackward(model.parameters(), AdamW).clip_grad_norm(1.0)


def test_a_new_wrapper_takes_the_model_over_and_hooks_can_be_removed():
    model = mlp()
    old, new = InBackward(model.parameters(), AdamW), InBackward(model.parameters(), AdamW)
    update(new, mlp_loss(model))
    assert (len(old.state), len(new.state)) == (0, 6)
    new.remove_hooks()
    mlp_loss(model).backward()
    assert model[0].weight.grad is not None
    new.step()
    assert {state["step"].item() for state in new.state.values()} == {2}


def test_autocast_does_not_reach_the_update():
    class Probe(AdamW):
        def step(self):
            seen.append(torch.is_autocast_enabled("cpu"))

    model, seen = mlp(), []
    optimizer = InBackward(model.parameters(), Probe)
    with torch.autocast("cpu"):
        update(optimizer, mlp_loss(model))
    assert seen == [False] * 6


@pytest.mark.parametrize(
    "scaled", [lambda s, loss: s.scale(loss) / 2, lambda s, loss: s.scale([loss])[0]]
)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_grad_scaler_is_refused_before_any_update(scaled, reentrant):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = InBackward(model.parameters(), AdamW)
    inputs = torch.ones(8, requires_grad=True)
    loss = checkpoint(model, inputs, use_reentrant=reentrant).sum()
    with pytest.raises(RuntimeError, match="InBackward cannot work under a GradScaler") as caught:
        scaled(scaler, loss).backward()
    optimizer.step()
    assert_same(model.parameters(), mlp().parameters())
    # The error is still alive, and the next, unscaled pass is not taken for the same one.
    update(optimizer, mlp_loss(model))
    assert caught.value.__traceback__
    assert not torch.equal(model[0].weight, mlp()[0].weight)


def test_a_grad_scaler_that_is_off_or_serves_another_model_is_no_obstacle():
    model, other, scaler = mlp(), mlp(), torch.amp.GradScaler("cpu")
    optimizer = InBackward(model.parameters(), AdamW)
    plain, off = AdamW(other.parameters()), torch.amp.GradScaler("cpu", enabled=False)
    for each, stepped, net in (scaler, plain, other), (off, optimizer, model):
        each.scale(mlp_loss(net)).backward()
        each.step(stepped)
    assert_same(model.parameters(), other.parameters())
