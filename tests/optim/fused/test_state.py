"""Checkpoints, and everything that can change under a cached table of addresses."""

import copy
import hashlib
import pickle
import weakref

import pytest
import torch
from support.fused import (
    SIX,
    assert_agrees,
    assert_identical,
    build,
    parameters,
    set_gradients,
    snapshot,
    train,
)

from optlab.optim import InBackward, MemoryEfficientFP16, fused
from optlab.optim.fused.base import FusedOptimizer

SHAPES = [(300,), (3, 5)]


def trained(name="adamw", dtype=torch.bfloat16, shapes=SHAPES, steps=2, **options):
    params = parameters(shapes, dtype)
    optimizer = build(name, params, **options)
    train(optimizer, params, range(steps))
    return optimizer, params


@pytest.mark.parametrize("name", SIX)
@pytest.mark.parametrize(("saver", "loader"), [("torch", "auto"), ("auto", "torch")])
def test_a_state_from_one_back_end_goes_on_in_another(name, saver, loader, tmp_path):
    unbroken, params = trained(name, backend=saver, rounding="correction", seed=3)
    torch.save(unbroken.state_dict(), tmp_path / "state.pt")
    copies = [torch.nn.Parameter(param.detach().clone()) for param in params]
    resumed = build(name, copies, backend=loader)
    resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    train(unbroken, params, [2, 3])
    train(resumed, copies, [2, 3])
    assert resumed.backends_used != unbroken.backends_used
    assert_agrees(name, snapshot(resumed), snapshot(unbroken))


@pytest.mark.parametrize(
    ("name", "digest"),
    [("adamw", "cdeb38d1589a"), ("adamw-4bit", "4e75cf05726e"), ("lion", "2dfa5e776a41")],
)
def test_format_version_1_keeps_its_bits(name, digest):
    """If this fails, the rounding changed, or what saved states mean.

    tests/store/test_format_1.py tells which. For the latter, raise `format.VERSION`, and migrate.
    """
    ramp = (torch.arange(300) * 37 % 101 - 50) / 64
    param = torch.nn.Parameter(ramp.bfloat16())
    optimizer = build(name, [param], rounding="correction")
    for step in range(4):
        param.grad = ramp.roll(step).bfloat16()
        optimizer.step()
    tensors = [
        value.flatten().view(torch.uint8) for _, value in sorted(snapshot(optimizer).items())
    ]
    assert hashlib.sha256(torch.cat(tensors).numpy()).hexdigest()[:12] == digest


def newer():
    saved = trained()[0].state_dict()
    saved["param_groups"][0]["format"] = "CompactAdamW/2"
    return saved


def cast_by_torch():
    saved = trained()[0].state_dict()
    saved["state"][0]["rms_codes"] = saved["state"][0]["rms_codes"].bfloat16()
    return saved


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (newer, "version 2.*upgrade"),
        (cast_by_torch, "rms_codes"),
        (lambda: trained("lion")[0].state_dict(), "saved by CompactLion"),
        (lambda: torch.optim.AdamW(parameters(SHAPES)).state_dict(), "another optimizer"),
        (lambda: trained(shapes=[(200,), (3, 5)])[0].state_dict(), "another model"),
        (lambda: trained(shapes=[(300,)])[0].state_dict(), "size"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(make, cause):
    optimizer, _ = trained(steps=3, lr=0.5)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(make())
    assert_identical(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_steps_its_own_tensors(duplicate):
    optimizer, params = trained("prodigy", backend="cpu-portable")
    before, twin = snapshot(optimizer), duplicate(optimizer)
    train(twin, twin.param_groups[0]["params"], [2])
    assert_identical(snapshot(optimizer), before)
    train(optimizer, params, [2])
    assert_identical(snapshot(twin), snapshot(optimizer))
    assert twin.backend == "cpu-portable"


def move_weights(optimizer, param):
    param.data = param.data.clone()


def move_state_tensor(optimizer, param):
    optimizer.state[param]["rms_codes"] = optimizer.state[param]["rms_codes"].clone()


def move_state_storage(optimizer, param):
    optimizer.state[param]["momentum_codes"].share_memory_()


def replace_state(optimizer, param):
    optimizer.state[param] = copy.deepcopy(optimizer.state[param])


def count_in_python(optimizer, param):
    optimizer.state[param]["step"] = int(optimizer.state[param]["step"])


def transpose_memory(optimizer, param):
    param.data = param.data.t().contiguous().t()


@pytest.mark.parametrize(
    "change",
    [
        move_weights,
        move_state_tensor,
        move_state_storage,
        replace_state,
        count_in_python,
        transpose_memory,
    ],
)
def test_tensors_may_move_between_steps(change):
    optimizer, params = trained()
    change(optimizer, params[1])
    train(optimizer, params, [2, 3])
    assert_identical(snapshot(optimizer), snapshot(trained(steps=4)[0]))


def test_the_dtype_may_change_between_steps():
    results = []
    for backend in ("auto", "torch"):
        optimizer, params = trained(dtype=torch.float32, backend=backend)
        params[0].data = params[0].data.half()
        train(optimizer, params, [2])
        results.append(snapshot(optimizer))
    assert_identical(*results)


def test_fp32_gradients_serve_bf16_weights():
    (param,) = parameters([(200,)], torch.bfloat16)
    expected = (param.detach().float() - 0.123456).bfloat16()
    param.grad_dtype = torch.float32
    param.grad = torch.full((200,), 0.123456)
    fused.CompactSGD([param], lr=1, rounding="nearest").step()
    assert torch.equal(param, expected)


def test_cleared_state_starts_again():
    optimizer, params = trained()
    optimizer.state.clear()
    train(optimizer, params, [2])
    assert int(optimizer.state[params[0]]["step"]) == 1


def test_what_no_longer_fits_is_refused_before_a_kernel_runs():
    optimizer, params = trained()
    params[0].data = torch.zeros(5000, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="momentum_codes"):
        train(optimizer, params, [2])

    optimizer, params = trained("adamw-4bit")
    optimizer.param_groups[0]["state_bits"] = 8
    with pytest.raises(ValueError, match="other options"):
        optimizer.step()

    optimizer, params = trained()
    params[0].grad.data = torch.zeros(3, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="does not fit"):
        optimizer.step()

    optimizer, params = trained()
    params[0].grad = params[0].grad.to_sparse()
    with pytest.raises(ValueError, match="sparse"):
        optimizer.step()

    optimizer, params = trained()
    params[0].grad.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        optimizer.step()


def test_autograd_notices_a_step_between_forward_and_backward():
    optimizer, params = trained()
    loss = params[0].square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_rounding_differs_between_tensors_and_seeds_and_uses_no_global_generator():
    def run(seed):
        params = [torch.nn.Parameter(torch.ones(256, dtype=torch.bfloat16)) for _ in range(2)]
        for param in params:
            param.grad = torch.ones_like(param)
        fused.CompactSGD(params, seed=seed).step()
        return params

    before = torch.get_rng_state()
    assert not torch.equal(*run(0))
    assert not torch.equal(run(0)[0], run(1)[0])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("adamw", "amsgrad", True),
        ("adamw", "differentiable", True),
        ("adamw", "betas", (0.9, 1.0)),
        ("adamw", "eps", float("nan")),
        ("adamw", "lr", "1e-3"),
        ("lion", "state_bits", 2),
        ("sgd", "nesterov", True),
        ("prodigy", "slice_p", 0),
        ("prodigy", "lr", 0.0),
        ("dadapt", "d0", 0.0),
        ("schedule-free", "betas", (0.0, 0.9)),
    ],
)
def test_a_bad_option_is_named(name, option, value):
    with pytest.raises(ValueError, match=option):
        build(name, parameters(SHAPES), **{option: value})


def test_a_bad_group_is_refused_and_not_kept():
    optimizer, params = trained()
    with pytest.raises(ValueError, match="float64"):
        optimizer.add_param_group({"params": parameters(SHAPES, torch.float64)})
    with pytest.raises(ValueError, match="state_bits"):
        optimizer.add_param_group({"params": parameters(SHAPES), "state_bits": 3})
    assert len(optimizer.param_groups) == 1
    set_gradients(params, 2)
    optimizer.step()


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_state_that_is_offloaded_between_steps_is_really_freed(backend):
    expected, _ = trained(steps=4, backend=backend)
    optimizer, params = trained(backend=backend)
    for step, move in ((2, torch.clone), (3, torch.detach)):
        old = [weakref.ref(t) for state in optimizer.state.values() for t in state.values()]
        for state in optimizer.state.values():
            state.update({key: move(value) for key, value in state.items()})
        assert not any(ref() is not None for ref in old)
        train(optimizer, params, [step])
    assert_identical(snapshot(optimizer), snapshot(expected))


@pytest.mark.parametrize("wrapper", [InBackward, MemoryEfficientFP16])
def test_numbers_kept_on_the_device_are_not_shared_by_a_resume(wrapper, monkeypatch):
    # As with Triton: `k` and the like are tensors that each optimizer changes in place.
    monkeypatch.setattr(FusedOptimizer, "_scalar_device", lambda *_: torch.device("cpu"))

    def wrapped(params):
        return wrapper(params, lambda groups: build("schedule-free", groups))

    params = parameters(SHAPES)
    unbroken = wrapped(params)
    train(unbroken, params, range(3))
    copies, saved = copy.deepcopy((params, unbroken.state_dict()))
    resumed = wrapped(copies)
    resumed.load_state_dict(saved)
    train(unbroken, params, [3, 4])
    train(resumed, copies, [3, 4])
    assert_identical(copies, params)
