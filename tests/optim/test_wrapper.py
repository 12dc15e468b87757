"""What holds for every wrapper."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref
from functools import partial

import bitsandbytes as bnb
import pytest
import schedulefree
import torch
from support.wrapped import WRAPPERS, assert_same, mlp, mlp_loss, through_a_file, update, weight
from torch.optim import SGD, Adagrad, AdamW, lr_scheduler

from optlab.optim import GaLoreAdamW
from optlab.testing import Capabilities, check_optimizer, run_check

each_wrapper = pytest.mark.parametrize("name", WRAPPERS)
unflattened = pytest.mark.parametrize("name", [name for name in WRAPPERS if name != "fp16-flat"])


def build(name, make=AdamW, seed=0, params=lambda model: model.parameters()):
    dtype, wrap = WRAPPERS[name]
    model = mlp(dtype, seed)
    return model, wrap(params(model), make)


def train(model, optimizer, steps):
    for step in steps:
        update(optimizer, mlp_loss(model, step))


@each_wrapper
def test_conformance(name):
    dtype, wrap = WRAPPERS[name]
    claims = Capabilities.like_adamw(
        dtype=dtype,
        bytes_per_parameter=8 if name in ("fp16-lean", "in-backward") else 12,
        invalid_options={"eps": -1.0},
        stale_state=True,
        freed_storage=True,
    )
    check_optimizer(lambda groups, **options: wrap(groups, partial(AdamW, **options)), claims)


@each_wrapper
@pytest.mark.parametrize(
    "make", [Adagrad, schedulefree.AdamWScheduleFree, partial(AdamW, lr=torch.tensor(1e-3))]
)
def test_resume_is_exact_with_state_in_groups_or_made_at_construction(name, make):
    dtype, wrap = WRAPPERS[name]
    run_check(
        "resume",
        lambda groups: wrap(groups, copy.deepcopy(make)),
        Capabilities.like_adamw(dtype=dtype),
    )


@each_wrapper
def test_empty_inner_state_does_not_hide_the_moments_from_a_checkpoint(name):
    dtype, wrap = WRAPPERS[name]
    make = schedulefree.AdamWScheduleFree
    run_check(
        "distributed_checkpoint",
        lambda groups: wrap(groups, make),
        Capabilities.like_adamw(dtype=dtype),
    )


@each_wrapper
def test_a_whole_update_may_be_compiled(name):
    (model, optimizer), (other, plain) = build(name), build(name)
    torch.compiler.reset()
    compiled = torch.compile(update, backend="eager")
    for step in range(2):
        compiled(optimizer, mlp_loss(model, step))
    train(other, plain, range(2))
    assert_same(model.parameters(), other.parameters())


def test_an_edited_master_weight_reaches_the_model():
    model, optimizer = build("bf16-master", partial(SGD, lr=0.0))
    optimizer.master_params()[0].detach().fill_(2.0)
    train(model, optimizer, [0])
    assert model[0].weight.unique().tolist() == [2.0]


@each_wrapper
def test_an_added_group_joins_schedule_free_in_train_mode(name):
    dtype, wrap = WRAPPERS[name]
    make = schedulefree.AdamWScheduleFree
    run_check(
        "add_param_group", lambda groups: wrap(groups, make), Capabilities.like_adamw(dtype=dtype)
    )


@unflattened
def test_group_keys_reach_galore_and_it_resumes(name):
    dtype, wrap = WRAPPERS[name]

    def factory(groups):
        keys = {"rank": 2, "update_proj_gap": 3, "svd": "randomized"}
        return wrap([group | keys for group in groups], GaLoreAdamW)

    run_check("resume", factory, Capabilities.like_adamw(dtype=dtype))
    # Two moments of 256 x 2 and a basis as large, beside the master copy where there is one.
    size = 3 * 512 * 4 / 256**2 + (4 if "master" in name else 0)
    run_check(
        "bytes_per_parameter",
        factory,
        Capabilities.like_adamw(dtype=dtype, bytes_per_parameter=size),
    )


@each_wrapper
def test_8bit_state_keeps_its_dtypes_through_a_resume(name):
    dtype, wrap = WRAPPERS[name]

    def start():
        params = [weight(torch.linspace(-1, 1, size), dtype) for size in (4095, 4096)]
        return params, wrap([{"params": [param]} for param in params], bnb.optim.AdamW8bit)

    def step(params, optimizer):
        update(optimizer, sum(param.float().square().mean() for param in params))

    (params, optimizer), (loaded, resumed) = start(), start()
    for _ in range(3):
        step(params, optimizer)
    for new, old in zip(loaded, params, strict=True):
        new.detach().copy_(old)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    dtypes = [state["state1"].dtype for state in resumed.state.values()]
    assert dtypes == [torch.float32, torch.uint8]
    step(params, optimizer)
    step(loaded, resumed)
    assert_same(loaded, params)


@each_wrapper
@pytest.mark.parametrize("lr", [8e-6, torch.tensor(8e-6, dtype=torch.float64)])
def test_the_logged_lr_is_every_inner_optimizers(name, lr):
    model, optimizer = build(name, lambda groups: AdamW(groups, lr=copy.deepcopy(lr)))
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 4))
    for step in range(5):
        inner = [
            group["lr"] for each in optimizer.inner_optimizers() for group in each.param_groups
        ]
        rates = {float(rate) for rate in (*inner, *scheduler.get_last_lr())}
        assert rates == {8e-6 * min(1, (step + 1) / 4)}
        train(model, optimizer, [step])
        scheduler.step()


@each_wrapper
def test_one_cycle_reaches_the_inner_momentum(name):
    _, optimizer = build(name)
    lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10, max_momentum=0.97)
    assert optimizer.inner_optimizers()[-1].param_groups[0]["betas"][0] == 0.97


@each_wrapper
def test_overrides_replace_saved_options(name):
    model, optimizer = build(name)
    lr_scheduler.StepLR(optimizer, 1)
    train(model, optimizer, range(2))
    saved = optimizer.state_dict()
    _, resumed = build(name)
    resumed.load_state_dict(saved, overrides={"lr": 0.5})
    lr_scheduler.LambdaLR(resumed, lambda step: 1.0)
    assert {each.param_groups[0]["lr"] for each in resumed.inner_optimizers()} == {0.5}
    assert saved["param_groups"][0]["lr"] == 1e-3
    with pytest.raises(ValueError, match="overrides names 'learning_rate'"):
        resumed.load_state_dict(saved, overrides={"learning_rate": 0.5})

    saved["param_groups"][0]["lr"] = 0.25
    resumed.load_state_dict(saved)
    assert {each.param_groups[0]["lr"] for each in resumed.inner_optimizers()} == {0.25}


@each_wrapper
def test_loading_shares_no_memory_with_the_source(name):
    (model, optimizer), (other, second) = build(name), build(name)
    train(model, optimizer, range(2))
    before = copy.deepcopy(optimizer.state_dict()["state"])
    second.load_state_dict(optimizer.state_dict())
    train(other, second, range(2))
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


@each_wrapper
def test_states_that_do_not_fit_are_refused(name):
    model, optimizer = build(name)
    saved = optimizer.state_dict()
    other = build("bf16-master" if name == "in-backward" else "in-backward")[1]
    fewer = build(name, params=lambda model: model[0].parameters())[1]
    for state, message in [
        (AdamW(model.parameters()).state_dict(), "saved by another optimizer"),
        (other.state_dict(), f"saved by {type(other).__name__}"),
        (fewer.state_dict(), "other parameters"),
        (saved | {"wrapper": saved["wrapper"] | {"version": 2}}, "newer optlab"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)


@each_wrapper
def test_frozen_parameters_cost_nothing_and_cannot_thaw_unnoticed(name):
    def params(model):
        model[0].requires_grad_(False)
        return [{"params": model[0].named_parameters()}, {"params": model[1:].named_parameters()}]

    model, optimizer = build(name, params=params)
    frozen = model[0].weight.clone()
    lr_scheduler.StepLR(optimizer, 1)
    train(model, optimizer, range(2))
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    held = [
        p for each in optimizer.inner_optimizers() for g in each.param_groups for p in g["params"]
    ]
    assert sum(map(torch.numel, held)) == sum(map(torch.numel, model[1:].parameters()))

    model[0].requires_grad_(True)
    with pytest.raises(RuntimeError, match="add_param_group"):
        train(model, optimizer, [2])
    optimizer.add_param_group({"params": model[0].named_parameters()})
    train(model, optimizer, [3])
    assert not torch.equal(model[0].weight, frozen)


@each_wrapper
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_its_own_model_alike(name, duplicate):
    model, optimizer = build(name)
    lr_scheduler.StepLR(optimizer, 1)
    train(model, optimizer, range(2))
    twin, twins = duplicate((model, optimizer))
    for pair in (model, optimizer), (twin, twins):
        pair[1].param_groups[0]["lr"] = 0.01
        train(*pair, range(2, 4))
    assert_same(twin.parameters(), model.parameters())


@each_wrapper
def test_a_wrapper_that_was_pickled_without_its_members_takes_another_group(name):
    model, optimizer = build(name, params=lambda model: list(model.parameters())[1:])
    del optimizer._members
    optimizer.add_param_group({"params": [first := next(model.parameters())]})
    before = first.detach().clone()
    train(model, optimizer, range(8))
    assert not torch.equal(first, before)


@each_wrapper
def test_the_model_does_not_keep_a_wrapper_alive(name):
    model, optimizer = build(name)
    reference = weakref.ref(optimizer)
    gc.disable()
    try:
        del optimizer
        assert reference() is None
    finally:
        gc.enable()
    mlp_loss(model).backward()
    assert model[0].weight.grad is not None


@each_wrapper
def test_torch_hooks_run(name):
    model, optimizer = build(name)
    seen = []
    for hook in "step_post", "state_dict_pre", "load_state_dict_post":
        getattr(optimizer, f"register_{hook}_hook")(lambda *_, hook=hook: seen.append(hook))
    train(model, optimizer, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == ["step_post", "state_dict_pre", "load_state_dict_post"]


@each_wrapper
def test_bad_factories_and_parameters_are_refused(name):
    dtype, wrap = WRAPPERS[name]
    model = mlp(dtype)
    for make in (
        AdamW(model.parameters()),
        lambda groups: None,
        lambda groups: SGD(model.parameters()),
        torch.optim.LBFGS,
    ):
        with pytest.raises(ValueError, match="make_optimizer"):
            wrap(model.parameters(), make)
    with pytest.raises(ValueError, match="params holds no parameter"):
        wrap(model.requires_grad_(False).parameters(), AdamW)


def test_the_wrappers_import_nothing_of_the_harness():
    code = (
        "import sys\n"
        "from optlab.optim import InBackward, MasterWeights, MemoryEfficientFP16\n"
        "heavy = {'pandas', 'pydantic', 'bitsandbytes'} & set(sys.modules)\n"
        "ours = {name.split('.')[1] for name in sys.modules if name.startswith('optlab.')}\n"
        "print(sorted(heavy | ours - {'optim', 'nn', 'errors', 'targets'}))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
