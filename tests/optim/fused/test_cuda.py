"""The Triton back end on a GPU. Its square roots and quotients may be an ulp or two off."""

import pytest
import torch
from support.fused import (
    DTYPES,
    SIX,
    VARIANTS,
    assert_identical,
    build,
    outcome,
    parameters,
    set_gradients,
    snapshot,
    train,
)

pytestmark = pytest.mark.gpu
SHAPES = [(0,), (5,), (4096,), (301, 77)]


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["contiguous", "unaligned", "transposed"])
def test_agrees_with_the_cpu_but_for_rare_roundings(name, dtype, layout):
    case = SHAPES, dtype, "stochastic", layout
    actual, expected = outcome(name, "triton", *case, device="cuda"), outcome(name, "torch", *case)
    assert actual.keys() == expected.keys()
    for key in (key for key in expected if key.endswith(" 3")):
        close = torch.isclose(actual[key].double(), expected[key].double(), rtol=1e-4, atol=1e-6)
        assert close.float().mean() > 0.98, key


@pytest.mark.parametrize("name", SIX)
def test_a_step_never_waits_for_the_device(name):
    params = parameters(SHAPES, torch.bfloat16, device="cuda")
    optimizer = build(name, params)
    train(optimizer, params, [0], max_grad_norm=1.0)
    set_gradients(params, 1)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, 0.0], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step(max_grad_norm=1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[params[1]]["step"] == 2


@pytest.mark.parametrize("name", SIX)
def test_a_cuda_graph_replays_the_eager_steps(name):
    results = []
    for captured in (False, True):
        params = parameters(SHAPES, torch.bfloat16, device="cuda")
        lr = torch.tensor(0.5, device="cuda")
        optimizer = build(name, params, lr=lr)
        train(optimizer, params, [0])
        set_gradients(params, 1)
        graph = torch.cuda.CUDAGraph()
        if captured:
            with torch.cuda.graph(graph):
                optimizer.step()
        for _ in range(3):
            lr *= 0.5
            (graph.replay if captured else optimizer.step)()
        results.append(snapshot(optimizer))
    assert_identical(*results)


def test_offsets_pass_two_to_the_31():
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of free device memory")
    param = torch.nn.Parameter(torch.zeros(2**31 + 4097, dtype=torch.bfloat16, device="cuda"))
    param.grad = torch.ones_like(param)
    build("adamw", [param], lr=0.25, rounding="nearest").step()
    assert param.min() == param.max() == -0.25
