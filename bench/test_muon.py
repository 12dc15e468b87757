"""CompactMuon's step beside torch's Muon, as ratios in one run, and its memory on GPT-2 124M.

Run `pytest bench/test_muon.py -s` on a quiet machine. A test fails if it misses its target.
`-m slow` adds width 1,024 without bf16 instructions, where torch's step takes over a minute.
"""

import json
import os
import statistics
import subprocess
import sys
import time

import pytest
import torch

from optlab.optim import CompactMuon, InBackward, param_groups
from optlab.worker.meters.memory import memory_meter
from optlab.worker.meters.storage import state_of, total_bytes
from optlab.workloads.gpt import GPT

# Both are read when torch starts, so these steps need a process of their own.
WITHOUT_BF16 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
# A comparison takes turns for about this long, in 1 to 30 rounds.
SECONDS = 3


def speedup(width, device="cpu"):
    """torch's median step over ours, on the hidden matrices of a GPT. Ours alone splits QKV."""
    model = GPT(vocab=8, context=8, depth=max(1, 512 // width), heads=4, width=width).to(device)
    groups = [group for group in param_groups("compact-muon", model) if group["use_muon"]]
    matrices = [param for group in groups for param in group["params"]]
    for param in matrices:
        param.grad = torch.randn_like(param)
    theirs, ours = torch.optim.Muon(matrices), CompactMuon(groups)

    def seconds_of(optimizer):
        start = time.perf_counter()
        optimizer.step()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    seconds_of(ours)
    first = seconds_of(theirs)
    # A first step that takes this long has no start-up worth leaving out.
    rounds, start = [(first, seconds_of(ours))] if first > SECONDS else [], time.perf_counter()
    while first <= SECONDS and len(rounds) < 30 and time.perf_counter() - start < SECONDS:
        rounds.append((seconds_of(theirs), seconds_of(ours)))
    other, own = (statistics.median(column) for column in zip(*rounds, strict=True))
    return other / own


def speedups(width, threads, environment):
    command = [sys.executable, __file__, str(width), *map(str, threads)]
    output = subprocess.check_output(command, env=os.environ | environment, text=True)
    return json.loads(output)


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs bf16 instructions")
@pytest.mark.parametrize("width", [128, 256, 512, 1024])
def test_step_with_bf16_instructions(width):
    found = speedups(width, (1, 2), {})
    print(f"\nwidth {width}, bf16 instructions, by threads: {found}")
    assert min(found.values()) >= 1.5


@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs AVX2")
@pytest.mark.parametrize("width", [128, 256, 512, pytest.param(1024, marks=pytest.mark.slow)])
def test_step_without_them(width):
    found = speedups(width, (1,), WITHOUT_BF16)
    print(f"\nwidth {width}, AVX2, by threads: {found}")
    assert min(found.values()) >= 10


@pytest.mark.gpu
@pytest.mark.parametrize("width", [768, 2048])
def test_cuda_step(width):
    found = speedup(width, "cuda")
    print(f"\nwidth {width}, {torch.cuda.get_device_name()}: {found:.2f}")
    assert found >= 1


@pytest.mark.parametrize(("in_backward", "target"), [(False, 5.4), (True, 3.4)])
def test_memory(in_backward, target):
    """In backward, the one gradient that exists at a time counts as a temporary."""
    with torch.device("meta"):
        model = GPT(vocab=50257, context=1024, depth=12, heads=12, width=768, bias=True)
    model = model.bfloat16().to_empty(device="cpu")
    model.head.weight = model.embedding.weight
    params = [torch.nn.init.zeros_(param) for param in model.parameters()]
    groups = param_groups("compact-muon", model)
    optimizer = InBackward(groups, CompactMuon) if in_backward else CompactMuon(groups)
    meter = memory_meter(torch.device("cpu"))
    with meter.watching(lambda: total_bytes(params)):
        for _ in range(2):  # In the first, not all state exists yet.
            optimizer.zero_grad()
            for param in params:
                param.sum().backward()
            optimizer.step()
    held = total_bytes(
        [params, [p.grad for p in params if p.grad is not None], state_of(optimizer)]
    )
    count, temporaries = sum(p.numel() for p in params), meter.peaks.peak_bytes - held
    print(f"\nin backward: {in_backward}; {held / count:.3f} bytes per parameter, and ", end="")
    print(f"{temporaries / 2**20:.0f} MiB of temporaries")
    assert held / count <= target
    assert temporaries <= optimizer.defaults["workspace_bytes"]


if __name__ == "__main__":
    found = {}
    for threads in sys.argv[2:]:
        torch.set_num_threads(int(threads))
        found[threads] = round(speedup(int(sys.argv[1])), 2)
    print(json.dumps(found))
