"""Tests of the Triton back end in Triton's interpreter.

The interpreter must be chosen before Triton is imported, so test_triton.py runs this file in a
process of its own. A launch takes a tenth of a second there.
"""

import pytest
import torch
from hypothesis import given, settings
from support.fused import (
    SIX,
    VARIANTS,
    assert_agrees,
    assert_identical,
    build,
    cases,
    conform,
    filter_outcome,
    outcome,
    parameters,
    snapshot,
    train,
    with_extreme_gradients,
)
from torch.utils._python_dispatch import TorchDispatchMode

from optlab.optim import CompactMuon

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on wrapping hashes.
CASES = cases([128, 1024, 2048, 2049, 4100], most=2)


@pytest.mark.parametrize(
    ("name", "dtype", "rounding", "layout"),
    [
        ("adamw", torch.bfloat16, "stochastic", "contiguous"),
        ("adamw-4bit", torch.float16, "correction", "contiguous"),
        ("lion", torch.float32, "stochastic", "contiguous"),
        ("lion-4bit", torch.bfloat16, "correction", "contiguous"),
        ("sgd", torch.float16, "stochastic", "strided"),
        ("sgd-plain", torch.bfloat16, "nearest", "unaligned"),
        ("prodigy", torch.float32, "stochastic", "contiguous"),
        ("prodigy-sliced", torch.bfloat16, "correction", "contiguous"),
        ("dadapt", torch.float32, "stochastic", "contiguous"),
        ("schedule-free", torch.float16, "nearest", "contiguous"),
    ],
)
def test_each_rule_agrees_with_the_reference(name, dtype, rounding, layout):
    case = [(0,), (2048 + 131,)], dtype, rounding, layout
    assert_agrees(name, outcome(name, "triton", *case), outcome(name, "torch", *case))


@settings(max_examples=8)
@given(case=CASES)
def test_adamw_agrees_for_any_size_dtype_and_stride(case):
    actual, expected = (outcome("adamw", each, **case, steps=2) for each in ("triton", "torch"))
    assert_identical(actual, expected)


@pytest.mark.parametrize("name", ["adamw", "lion-4bit", "sgd"])
def test_huge_tiny_and_missing_gradients_agree(name):
    assert_identical(with_extreme_gradients(name, "triton"), with_extreme_gradients(name, "torch"))


@pytest.mark.parametrize("grads", [True, False])
def test_channels_last_agrees(grads):
    case = torch.bfloat16, True, grads, [(9, 27, 3, 3), (2, 3, 5)]
    assert_identical(*(filter_outcome("adamw", each, *case) for each in ("triton", "torch")))


class NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a step read a tensor"
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["adamw", "prodigy", "dadapt", "schedule-free"])
def test_scaling_clipping_and_skipping_never_read_a_tensor_on_the_host(name):
    results = []
    for backend in ("triton", "torch"):
        params = parameters([(100,)])
        optimizer = build(name, params, backend=backend, lr=torch.tensor(0.5))
        train(optimizer, params, [0])
        addresses = [v.data_ptr() for v in optimizer.param_groups[0].values() if torch.is_tensor(v)]
        for overflow in (1.0, 0.0):
            optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0), torch.tensor([overflow])
            with NoWaiting() if backend == "triton" else torch.no_grad():
                optimizer.step(max_grad_norm=0.1)
        # A CUDA graph needs them to change in place.
        group = optimizer.param_groups[0]
        assert addresses == [v.data_ptr() for v in group.values() if torch.is_tensor(v)]
        results.append(snapshot(optimizer))
    assert results[0]["step 0"] == 2
    floats = [{k: v for k, v in each.items() if v.is_floating_point()} for each in results]
    torch.testing.assert_close(*floats, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_agrees_with_the_reference_and_never_reads_a_tensor_on_the_host(dtype):
    results = []
    for backend in ("triton", "torch"):
        params = parameters([(48, 47)], dtype)
        options = {"lr": torch.tensor(0.5), "cautious_decay": True, "ns_dtype": "bfloat16"}
        optimizer = CompactMuon([{"params": params, "split": (8, 4)}], backend=backend, **options)
        train(optimizer, params, [0])
        for overflow in (1.0, 0.0):
            optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0), torch.tensor([overflow])
            with NoWaiting() if backend == "triton" else torch.no_grad():
                optimizer.step()
        results.append(snapshot(optimizer))
    assert results[0]["step 0"] == 2
    assert_identical(*results)


@pytest.mark.parametrize("name", ["adamw", "prodigy"])
def test_a_state_goes_from_triton_to_the_cpu_and_back(name):
    params = parameters([(200,)], torch.bfloat16)
    optimizer = build(name, params)
    for step, backend in enumerate(["triton", "auto", "triton"]):
        saved, optimizer = optimizer.state_dict(), build(name, params, backend=backend)
        assert not any(map(torch.is_tensor, saved["param_groups"][0].values()))
        optimizer.load_state_dict(saved)
        train(optimizer, params, [step])
    expected = outcome(name, "torch", [(200,)], torch.bfloat16, "stochastic")
    assert_agrees(name, snapshot(optimizer), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
@settings(max_examples=10)
@given(case=CASES)
def test_every_rule_agrees_for_any_size_dtype_and_stride(name, case):
    assert_agrees(name, outcome(name, "triton", **case), outcome(name, "torch", **case))


@pytest.mark.slow
@pytest.mark.parametrize("name", SIX)
def test_conforms(name):
    conform(name, "triton", torch.float32)
