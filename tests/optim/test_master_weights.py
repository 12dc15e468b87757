from functools import partial

import pytest
import torch
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from support.wrapped import assert_same, linear_loss, mlp, mlp_loss, through_a_file, update, weight
from torch.optim import SGD, AdamW

from optlab.optim import DynamicLossScaler, GaLoreAdamW, InBackward, MasterWeights
from optlab.testing import Capabilities, run_check

both_layouts = pytest.mark.parametrize("flatten", [False, True])


def masters(optimizer):
    return torch.cat([tensor.detach().flatten() for tensor in optimizer.master_params()])


@both_layouts
def test_masters_equal_fp32_adamw_on_the_same_gradients(flatten):
    model = mlp(torch.bfloat16)
    copies = [param.detach().float() for param in model.parameters()]
    optimizer, reference = MasterWeights(model.parameters(), AdamW, flatten=flatten), AdamW(copies)
    for step in range(10):
        update(optimizer, mlp_loss(model, step))
        for copy, param in zip(copies, model.parameters(), strict=True):
            copy.grad = param.grad.float()
        reference.step()
    torch.testing.assert_close(masters(optimizer), torch.cat([c.flatten() for c in copies]))
    assert torch.equal(
        masters(optimizer).bfloat16(), torch.cat([p.flatten() for p in model.parameters()])
    )
    assert all(tensor.grad is None for tensor in optimizer.master_params())


@pytest.mark.parametrize(("gradient", "decay", "expected"), [(1, 0, 0.900), (0, 0.1, 0.990)])
def test_masters_move_where_pure_bf16_stalls(gradient, decay, expected):
    make = partial(AdamW, lr=1e-3, weight_decay=decay)
    bare, wrapped = weight([1.0], torch.bfloat16), weight([1.0], torch.bfloat16)
    pure, optimizer = make([bare]), MasterWeights([wrapped], make)
    for _ in range(100):
        update(pure, linear_loss(bare, [gradient]))
        update(optimizer, linear_loss(wrapped, [gradient]))
    assert bare.item() == 1
    assert masters(optimizer).item() == pytest.approx(expected, abs=1e-4)


@both_layouts
@pytest.mark.parametrize("model_first", [False, True])
def test_resuming_keeps_the_masters_low_bits(flatten, model_first):
    def start():
        param = weight([1.0], torch.bfloat16)
        return param, MasterWeights([param], partial(SGD, lr=1e-4), flatten=flatten)

    (kept, unbroken), (param, optimizer) = start(), start()
    for step in range(100):
        if step % 10 == 0:
            values, state = through_a_file((param.detach(), optimizer.state_dict()))
            param, optimizer = start()
            if model_first:
                param.detach().copy_(values)
            optimizer.load_state_dict(state)
            param.detach().copy_(values)
        update(optimizer, linear_loss(param, [1]))
        update(unbroken, linear_loss(kept, [1]))
    assert masters(optimizer).item() == masters(unbroken).item() == pytest.approx(0.99, abs=1e-5)


@both_layouts
def test_weights_loaded_after_the_optimizer_was_built_are_not_overwritten(flatten):
    model, pretrained = mlp(torch.bfloat16), mlp(torch.bfloat16, seed=1)
    optimizer = MasterWeights(model.parameters(), partial(SGD, lr=0), flatten=flatten)
    model.load_state_dict(pretrained.state_dict())
    update(optimizer, mlp_loss(model))
    assert_same(model.parameters(), pretrained.parameters())


def test_flat_copies_are_per_group_and_fp32_parameters_have_none():
    model = mlp(torch.float16)
    model[1].float()
    groups = [{"params": model[:2].parameters()}, {"params": model[3].parameters(), "lr": 0.5}]
    optimizer = MasterWeights(groups, AdamW, flatten=True)
    assert [tensor.shape for tensor in optimizer.master_params()] == [(8 * 16 + 16,), (16 * 4 + 4,)]
    (inner,) = optimizer.inner_optimizers()
    assert [(len(g["params"]), g["lr"]) for g in inner.param_groups] == [(3, 1e-3), (1, 0.5)]


def test_a_factory_may_form_its_own_groups():
    def make(params):
        matrices = {"params": [p for p in params if p.ndim == 2], "rank": 2}
        return GaLoreAdamW([matrices, {"params": [p for p in params if p.ndim < 2]}])

    model = mlp(torch.bfloat16)
    optimizer = MasterWeights(model.parameters(), make)
    update(optimizer, mlp_loss(model))
    assert optimizer.param_groups[0]["params"] == [model[0].weight, model[3].weight]
    assert len(optimizer.inner_optimizers()[0].projections()) == 2


def test_prodigy_adapts_on_masters_but_not_on_bf16():
    found = []
    for wrap in (lambda params, make: make(params)), MasterWeights:
        param = weight([1.0] * 16, torch.bfloat16)
        optimizer = wrap([param], Prodigy)
        for _ in range(100):
            update(optimizer, param.float().square().sum())
        found.append(optimizer.param_groups[0]["d"])
    assert found[0] == 1e-6
    assert found[1] == pytest.approx(0.42, abs=0.03)
    run_check(
        "resume", partial(MasterWeights, make_optimizer=Prodigy), Capabilities(dtype=torch.bfloat16)
    )


@both_layouts
def test_schedule_free_evaluates_the_averaged_weights_in_the_model(flatten):
    make = partial(AdamWScheduleFree, lr=0.05)
    param, plain = weight([1.0, -1.0], torch.bfloat16), weight([1.0, -1.0], torch.float32)
    optimizer, reference = MasterWeights([param], make, flatten=flatten), make([plain])
    for step in range(1, 21):
        for each, its in (optimizer, param), (reference, plain):
            each.train()
            update(each, linear_loss(its, [1, -step]))
        if step % 5 == 0:
            training = param.clone()
            optimizer.eval()
            # From the definition: the training point is y = beta x + (1 - beta) z.
            averaged = (plain - 0.1 * reference.state[plain]["z"]) / 0.9
            assert torch.equal(param, averaged.bfloat16())
            assert not torch.equal(param, training)
    optimizer.train()
    torch.testing.assert_close(masters(optimizer), plain.detach())


@pytest.mark.parametrize(
    ("keys", "make"),
    [({"rank": 2}, AdamW), ({}, torch.optim.Adafactor), ({}, partial(GaLoreAdamW, rank=2))],
)
def test_flatten_refuses_what_needs_matrices(keys, make):
    with pytest.raises(ValueError, match="flatten"):
        MasterWeights([{"params": mlp(torch.float16).parameters(), **keys}], make, flatten=True)


def test_in_backward_belongs_outside():
    with pytest.raises(ValueError, match="MasterWeights inside InBackward"):
        MasterWeights(mlp().half().parameters(), lambda groups: InBackward(groups, AdamW))


@both_layouts
def test_a_weight_that_is_given_new_data_is_not_overwritten(flatten):
    param = torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    optimizer = MasterWeights([param], partial(SGD, lr=1.0), flatten=flatten)
    param.data = torch.full_like(param, 5)
    update(optimizer, param.sum())
    assert param.tolist() == [4] * 4


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float16), (torch.float16, torch.float32)])
def test_a_model_that_is_cast_afterwards_is_refused(dtypes):
    model = torch.nn.Linear(2, 1).to(dtypes[0])
    optimizer = MasterWeights(model.parameters(), SGD, DynamicLossScaler(init_scale=128))
    before = model.to(dtypes[1]).weight.detach().clone()
    optimizer.backward(model.weight.sum())
    with pytest.raises(RuntimeError, match="cast or moved"):
        optimizer.step()
    assert torch.equal(model.weight, before)
