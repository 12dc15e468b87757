"""GaLore against galore-torch, on a 2048 x 2048 gradient whose singular values fall as 1/k.

Run `pytest bench/test_galore.py` on a quiet machine. Each test prints its ratio. Both optimizers
take turns in one process, so that a drifting clock speed affects them alike.
"""

import statistics
import time

import pytest
import torch
from torch import nn

from optlab.optim.galore import GaLoreAdafactor, GaLoreAdamW

galore_torch = pytest.importorskip("galore_torch")

SIZE, RANK = 2048, 128
VALUES = 1 / torch.arange(1, SIZE + 1)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ADAMW = {"lr": 1e-3, "no_deprecation_warning": True}
ADAFACTOR = {"lr": 1e-3, "relative_step": False, "scale_parameter": False}


@pytest.fixture(scope="module", params=DEVICES)
def grad(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(SIZE, SIZE, generator=generator)).Q for _ in "UV")
    return ((left * VALUES) @ right.T).to(request.param)


def build(cls, options, grad, gap, **more):
    param = nn.Parameter(torch.zeros_like(grad))
    param.grad = grad
    group = {"rank": RANK, "update_proj_gap": gap, "scale": 0.25, "proj_type": "std", **more}
    return cls([{"params": [param], **group}], **options)


def speedup(benchmark, ours, theirs, grad, rounds):
    """galore-torch's median step time over ours. The first step of each is left out."""
    seconds = {ours: [], theirs: []}

    def step(optimizer):
        start = time.perf_counter()
        optimizer.step()
        if grad.is_cuda:
            torch.cuda.synchronize()
        seconds[optimizer].append(time.perf_counter() - start)

    step(theirs)
    step(ours)
    benchmark.pedantic(step, args=(ours,), setup=lambda: step(theirs), rounds=rounds)
    own, other = (statistics.median(seconds[each][1:]) for each in (ours, theirs))
    benchmark.extra_info.update(galore_torch_seconds=other, speedup=other / own)
    return other / own


def test_randomized_refresh(benchmark, grad, capsys):
    ours = build(GaLoreAdamW, ADAMW, grad, gap=1, svd="randomized")
    theirs = build(galore_torch.GaLoreAdamW, ADAMW, grad, gap=1)
    ratio = speedup(benchmark, ours, theirs, grad, rounds=3)
    (state,) = ours.state.values()
    kept = (grad @ state["right_basis"].T).square().sum().item()
    energy = benchmark.extra_info["energy"] = kept / VALUES[:RANK].square().sum().item()
    with capsys.disabled():
        print(
            f"\n{grad.device.type}: a step with a randomized refresh is {ratio:.1f} times as fast "
            f"as galore-torch's, and keeps {energy:.3%} of the exact subspace's energy"
        )
    assert energy >= 0.99
    assert ratio >= 10


@pytest.mark.parametrize(("cls", "options"), [(GaLoreAdamW, ADAMW), (GaLoreAdafactor, ADAFACTOR)])
def test_ordinary_step(benchmark, grad, cls, options, capsys):
    ours = build(cls, options, grad, gap=10**6, svd="randomized")
    theirs = build(getattr(galore_torch, cls.__name__), options, grad, gap=10**6)
    ratio = speedup(benchmark, ours, theirs, grad, rounds=40)
    with capsys.disabled():
        print(
            f"\n{grad.device.type}: an ordinary {cls.__name__} step is {ratio:.2f} times as fast "
            "as galore-torch's"
        )
    assert ratio >= 1
