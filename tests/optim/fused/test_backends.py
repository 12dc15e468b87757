import multiprocessing
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from support.fused import (
    CPU_BACKENDS,
    DTYPES,
    SIX,
    VARIANTS,
    assert_agrees,
    assert_identical,
    build,
    cases,
    outcome,
    parameters,
    require_backend,
    set_gradients,
    snapshot,
    train,
)
from torch.profiler import ProfilerActivity, profile

from optlab.optim.fused import CompactAdamW, backends
from optlab.optim.fused.cpu import backend as cpu_backend
from optlab.optim.fused.cpu.backend import instruction_sets


@pytest.fixture(autouse=True)
def _kernels():
    require_backend("cpu")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", VARIANTS)
@settings(max_examples=20)
@given(case=cases([127, 128, 129, 16384, 16385, 49200], most=3))
def test_every_instruction_set_agrees_with_the_reference(name, case):
    expected = outcome(name, "torch", **case | {"layout": "contiguous"})
    first, *others = (outcome(name, f"cpu-{each}", **case) for each in instruction_sets())
    assert_agrees(name, first, expected)
    for other in others:
        assert_identical(other, first)


def test_the_reference_takes_large_tensors_in_pieces():
    case = {"shapes": [(70001,)], "dtype": torch.bfloat16, "rounding": "correction"}
    assert_identical(outcome("adamw-4bit", "torch", **case), outcome("adamw-4bit", "cpu", **case))


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("name", ["adamw", "adamw-4bit", "dadapt", "prodigy-sliced"])
def test_nothing_is_written_beyond_a_tensor(name, backend):
    require_backend(backend)
    params = parameters([(1,), (131,)], torch.bfloat16)
    optimizer = build(name, params, backend=backend, rounding="correction")
    train(optimizer, params, [0])
    buffers = []

    def fenced(tensor):
        buffers.append(torch.full((tensor.numel() + 512,), 77, dtype=tensor.dtype))
        return buffers[-1][256:-256].view(tensor.shape).copy_(tensor.detach())

    for param in params:
        param.data = fenced(param)
        optimizer.state[param] = {key: fenced(t) for key, t in optimizer.state[param].items()}
    train(optimizer, params, [1])
    assert int(optimizer.state[params[0]]["step"]) == 2
    assert all((b[:256] == 77).all() and (b[-256:] == 77).all() for b in buffers)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("eps", [1e-8, 0])
def test_adamw_agrees_over_many_blocks_of_small_weights(dtype, eps):
    """Weights on both sides of fp16's smallest normal one. With no eps, products can be ties."""

    def after_steps(backend):
        (param,) = params = parameters([(16384 + 21 * 128 + 5,)], dtype)
        param.data *= torch.logspace(-9, 0, param.numel()).to(dtype)
        optimizer = build("adamw", params, backend=backend, lr=1e-7, eps=eps)
        train(optimizer, params, range(3))
        return {key: x.flatten().view(torch.uint8) for key, x in snapshot(optimizer).items()}

    expected = after_steps("torch")
    for each in instruction_sets():
        assert_identical(after_steps(f"cpu-{each}"), expected)


LARGE = {"shapes": [(400_001,), (50,)], "dtype": torch.bfloat16, "rounding": "stochastic"}


@pytest.mark.parametrize("name", ["adamw", "prodigy"])
def test_the_thread_count_changes_no_result(name, set_threads, monkeypatch):
    results = []
    for threads, pool in [(1, None), (3, None), (2, cpu_backend.torch_thread_pool())]:
        monkeypatch.setattr(cpu_backend, "torch_thread_pool", lambda pool=pool: pool)
        params = parameters(LARGE["shapes"], torch.bfloat16)
        optimizer = build(name, params)
        set_gradients(params, 0)
        set_threads(threads)
        for _ in range(3):
            optimizer.step()
        set_threads(1)
        results.append(snapshot(optimizer))
        assert_identical(results[-1], results[0])


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_steps_with_threads(set_threads):
    params = parameters(LARGE["shapes"])
    optimizer = build("adamw", params)
    set_gradients(params, 0)
    set_threads(2)
    optimizer.step()

    def child():
        optimizer.step()
        sys.exit(int(optimizer.state[params[0]]["step"]))

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 2


@pytest.mark.parametrize("name", SIX)
def test_a_step_allocates_no_full_size_temporary(name):
    params = parameters([(65536,)], torch.bfloat16)
    optimizer = build(name, params)
    train(optimizer, params, [0])
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        optimizer.step(max_grad_norm=1.0)
        torch.empty(1000, dtype=torch.uint8)
    assert max(event.cpu_memory_usage for event in profiler.events()) == 1000


def test_it_says_which_back_end_it_uses():
    params = parameters([(4,)])
    optimizer = CompactAdamW(params)
    assert (optimizer.backend, optimizer.backends_used) == (f"cpu-{instruction_sets()[-1]}", set())
    train(optimizer, params, [0])
    assert optimizer.backends_used == {optimizer.backend}
    assert CompactAdamW(parameters([(4,)], device="meta")).backend == "torch"


def test_a_back_end_that_cannot_run_is_an_error(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(backends, "instruction_sets", lambda: ("portable",))
    for name, cause in [("triton", "CUDA"), ("cpu-avx2", "no avx2"), ("numba", "one of")]:
        with pytest.raises(ValueError, match=f"backend.*{cause}"):
            CompactAdamW(parameters([(4,)]), backend=name)
    with pytest.raises(ValueError, match="CPU only"):
        CompactAdamW(parameters([(4,)], device="meta"), backend="cpu")


def test_without_a_compiler_only_auto_falls_back_and_it_warns(monkeypatch):
    monkeypatch.setattr(backends, "library_or_reason", lambda: "no C compiler was found")
    with pytest.raises(ValueError, match="no C compiler"):
        CompactAdamW(parameters([(4,)]), backend="cpu")
    with pytest.warns(UserWarning, match="no C compiler.*slower"):
        assert CompactAdamW(parameters([(4,)])).backend == "torch"


def test_importing_compiles_nothing_and_leaves_triton_alone():
    code = (
        "import sys; from optlab.optim import CompactAdamW;"
        "from optlab.optim.fused.cpu.build import library_or_reason as find;"
        "print('triton' in sys.modules, find.cache_info().currsize)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False", "0"]
