"""The fused optimizers beside their peers: step time and memory, as ratios in one run.

Run `pytest bench/test_fused.py` on a quiet machine with 10 GB of memory. It prints a table, and
saves it as results/bench/fused.json. A test fails if it misses its target. `-m slow` runs torchao,
which compiles for minutes. OPTLAB_BENCH_SMOKE=1 checks the benchmark itself on small tensors, with
no targets and no file. `-k headline` runs only the comparisons that the README quotes.
"""

import gc
import json
import math
import os
import statistics
import time
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path

import pytest
import torch
from rich.console import Console
from rich.table import Table

from optlab.optim import CompactAdamW, InBackward, create
from optlab.optim.fused.cpu.backend import instruction_sets
from optlab.worker.meters.memory import memory_meter
from optlab.worker.meters.storage import total_bytes
from optlab.worker.process.host import describe_host

SMOKE = os.environ.get("OPTLAB_BENCH_SMOKE") == "1"
OUTPUT = Path(__file__).parents[1] / "results" / "bench" / "fused.json"
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
# A comparison takes turns for about this long at each thread count, in 3 to 30 rounds.
SECONDS = 0 if SMOKE else 2.5


def gpt2_shapes(width, depth, vocabulary, context):
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    layer = [*matrices, *(shape[:1] for shape in matrices), *[(width,)] * 4]
    return [(vocabulary, width), (context, width), *layer * depth, (width,), (width,)]


SHAPES = {
    "gpt2": gpt2_shapes(64, 1, 100, 64) if SMOKE else gpt2_shapes(768, 12, 50257, 1024),
    "small": [(64,), (300,), (768,), (32, 32), (64, 64)] * (2 if SMOKE else 400),
}
# For one comparison each. At a million elements, the original Prodigy's temporaries stay in cache.
SPECIAL_SHAPES = {
    "channels_last": [(c, c, 3, 3) for c in ([16] if SMOKE else [128, 256, 512, 512] * 16)],
    "million": [(32, 32)] if SMOKE else [(1024, 1024)] * 48,
}
ALL_SHAPES = SHAPES | SPECIAL_SHAPES

# A contender is a name in the catalog, the weights' dtype, and options.
TORCH = ("adamw-fused", FP32, {})
COMPACT = ("compact-adamw", BF16, {})
ON_FP16 = ("compact-adamw", FP16, {})
FUSED_THREE = [
    ((f"{name}-fused", FP32, {}), (name, FP32, {}))
    for name in ("prodigy", "dadapt-adamw", "schedulefree-adamw")
]
REPORTED = [
    ("compact-adamw", BF16, {"state_bits": 4}),
    ("compact-adamw", BF16, {"rounding": "correction"}),
    ("compact-lion", BF16, {}),
    ("compact-sgd", BF16, {}),
]
TORCHAO = [(COMPACT, (f"torchao-adamw-{bits}bit", BF16, {}), None) for bits in (8, 4)]

# Ours, theirs, and the least ratio of their time to ours, if there is a target.
HEADLINE = [
    (COMPACT, TORCH, 1.8),
    (("compact-adamw", BF16, {"backend": "cpu-avx2"}), TORCH, 1),
    (ON_FP16, TORCH, 1),
    *((ours, theirs, 3) for ours, theirs in FUSED_THREE),
]
HEADLINE_SPECIAL = [(COMPACT, TORCH, 1, "channels_last"), (*FUSED_THREE[0], 2.5, "million")]
ON_CPU = [
    (("compact-adamw", FP32, {}), TORCH, 1),
    (COMPACT, ("adamw-8bit", BF16, {}), 20),
    *((ours, TORCH, None) for ours in REPORTED),
    (("compact-adamw", BF16, {"backend": "cpu-portable"}), TORCH, None),
]
ON_CUDA = [
    (COMPACT, TORCH, 2),
    (COMPACT, ("flash-adamw", BF16, {}), 1),
    (COMPACT, ("adamw-8bit", BF16, {}), None),
    *((ours, theirs, None) for ours, theirs in FUSED_THREE),
    *((ours, TORCH, None) for ours in [("compact-adamw", FP32, {}), ON_FP16, *REPORTED]),
]


def label(contender):
    name, dtype, options = contender
    short = {FP32: "fp32", BF16: "bf16", FP16: "fp16"}[dtype]
    return " ".join([name, short, *(f"{key}={value}" for key, value in options.items())])


def comparisons(rows, slow=()):
    return [
        pytest.param(
            *row, id=f"{label(row[0])} vs {label(row[1])}", marks=[pytest.mark.slow] * (row in slow)
        )
        for row in (*rows, *slow)
    ]


@pytest.fixture(scope="module")
def report(pytestconfig):
    """Collects rows, and prints and saves them at the end."""
    rows = []
    yield rows
    columns = list(dict.fromkeys(row["case"] for row in rows))
    table = Table("", *columns, "target", box=None)
    for name in dict.fromkeys(row["name"] for row in rows):
        found = {row["case"]: row for row in rows if row["name"] == name}
        cells = [
            f"{found[case]['value']:.2f}{' MISSED' * (not found[case]['met'])}"
            if case in found
            else ""
            for case in columns
        ]
        table.add_row(name, *cells, next((r["target"] for r in found.values() if r["target"]), ""))
    with pytestconfig.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        Console(width=170).print("", table)
    if rows and not SMOKE:
        host = describe_host(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        OUTPUT.parent.mkdir(parents=True, exist_ok=True)
        saved = {"host": asdict(host), "instruction_sets": instruction_sets(), "rows": rows}
        OUTPUT.write_text(json.dumps(saved, indent=1) + "\n")


def record(report, name, case, value, *, least=None, most=None, **more):
    """Adds a row, and returns whether it meets its target."""
    target = f">= {least}" if least else f"<= {most}" if most else ""
    met = SMOKE or (least or -math.inf) <= value <= (most or math.inf)
    report.append(
        {"name": name, "case": case, "value": value, "target": target, "met": met, **more}
    )
    return met


@cache
def noise():
    return torch.randn(2**20 + 7, generator=torch.Generator().manual_seed(0))


def tensors(shapes, dtype, device, scale):
    pool = (noise() * scale).to(device, dtype)
    sizes = [math.prod(shape) for shape in shapes]
    tiled = (pool.repeat(-(-size // len(pool))) if size > len(pool) else pool for size in sizes)
    return [
        t[:size].view(shape).clone() for t, size, shape in zip(tiled, sizes, shapes, strict=True)
    ]


def stepper(contender, shapes, device):
    name, dtype, options = contender
    for module in ("torchao", "flashoptim"):
        if name.startswith(module[:5]):
            pytest.importorskip(module)
    if options.get("backend", "cpu-portable").removeprefix("cpu-") not in instruction_sets():
        pytest.skip("this processor lacks those instructions")
    weights, grads = (tensors(ALL_SHAPES[shapes], dtype, device, scale) for scale in (0.02, -1e-3))
    layout = torch.channels_last if shapes == "channels_last" else torch.contiguous_format
    params = [torch.nn.Parameter(w.contiguous(memory_format=layout)) for w in weights]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.contiguous(memory_format=layout)
    if name.startswith(("prodigy", "dadapt")):
        options = options | {"growth_rate": 1.02}  # under one constant gradient, d would overflow
    optimizer = create(name, [{"params": params}], **options)
    optimizer.step()
    return optimizer.step


def seconds_of(function, device):
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - start


def take_turns(functions, device):
    """Median seconds of each. Turns share any drift, and none finds its own data in the cache."""
    rounds, start = [], time.perf_counter()
    while len(rounds) < 3 or (len(rounds) < 30 and time.perf_counter() - start < SECONDS):
        rounds.append([seconds_of(function, device) for function in functions])
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def compare(benchmark, report, ours, theirs, target, shapes, device, thread_counts):
    gc.collect()
    steps = [stepper(each, shapes, device) for each in (theirs, ours)]
    size, met = sum(map(math.prod, ALL_SHAPES[shapes])), []
    for count in thread_counts:
        with threads(count):
            other, own = take_turns(steps, device)
        case = f"{shapes}, {count} thr" if device == "cpu" else f"{shapes}, cuda"
        times = {"ns_per_parameter": 1e9 * own / size, "their_ns_per_parameter": 1e9 * other / size}
        name = f"{label(ours)} vs {label(theirs)}"
        met.append(record(report, name, case, other / own, least=target, **times))
        benchmark.extra_info[case] = report[-1]
    benchmark.pedantic(seconds_of, (steps[1], device), rounds=2)
    assert all(met), report[-len(met) :]


def on_avx512(target):
    return target if "avx512" in instruction_sets() else None


def on_this_cpu(target, theirs):
    """The headline targets. With only AVX2, the compact step must be no slower than torch's."""
    fallback = 1 if theirs == TORCH and "avx2" in instruction_sets() else None
    return on_avx512(target) or fallback


@pytest.mark.parametrize(("ours", "theirs", "target"), comparisons(HEADLINE))
@pytest.mark.parametrize("shapes", SHAPES)
def test_headline(benchmark, report, ours, theirs, target, shapes):
    compare(benchmark, report, ours, theirs, on_this_cpu(target, theirs), shapes, "cpu", (1, 2))


@pytest.mark.parametrize(("ours", "theirs", "target", "shapes"), comparisons(HEADLINE_SPECIAL))
def test_headline_on_special_shapes(benchmark, report, ours, theirs, target, shapes):
    compare(benchmark, report, ours, theirs, on_this_cpu(target, theirs), shapes, "cpu", (1, 2))


@pytest.mark.parametrize(("ours", "theirs", "target"), comparisons(ON_CPU, TORCHAO))
@pytest.mark.parametrize("shapes", SHAPES)
def test_cpu_step(benchmark, report, ours, theirs, target, shapes):
    compare(benchmark, report, ours, theirs, on_avx512(target), shapes, "cpu", (1, 2))


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def on_h100(target):
    return target if "H100" in torch.cuda.get_device_name() else None


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize(("ours", "theirs", "target"), comparisons(ON_CUDA, TORCHAO))
@pytest.mark.parametrize("shapes", SHAPES)
def test_cuda_step(benchmark, report, ours, theirs, target, shapes):
    compare(benchmark, report, ours, theirs, on_h100(target), shapes, "cuda", (1,))


@pytest.mark.gpu
@needs_cuda
def test_cuda_bandwidth(report):
    """The step is replayed from a graph, so that the kernels are timed and not Python."""
    size = sum(map(math.prod, SHAPES["gpt2"]))
    moved = (10 + 16 / 128) * size
    source, target = torch.zeros(2, int(moved / 32) * 16, dtype=torch.uint8, device="cuda")
    step, graph = stepper(COMPACT, "gpt2", "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    copy, own = take_turns([lambda: target.copy_(source), graph.replay], "cuda")
    name, speed = "compact-adamw bf16, share of copy bandwidth", {"bytes_per_second": moved / own}
    assert record(report, name, "gpt2, cuda", copy / own, least=on_h100(0.85), **speed)


@pytest.mark.parametrize(
    ("bits", "in_backward", "target"),
    [(8, False, 6.1), (8, True, 4.1), (4, False, 5.2), (4, True, 3.2)],
)
@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])]
)
def test_memory(report, bits, in_backward, target, shapes, device):
    """The allocator's peak over two whole steps, so any temporary counts."""
    gc.collect()
    outside = torch.cuda.memory_allocated() if device == "cuda" else 0
    params = list(map(torch.nn.Parameter, tensors(SHAPES[shapes], BF16, device, 0.02)))

    def make(groups):
        return CompactAdamW(groups, state_bits=bits)

    optimizer = InBackward(params, make) if in_backward else make(params)
    meter = memory_meter(torch.device(device))
    with meter.watching(lambda: total_bytes(params)):
        for _ in range(2):
            for param in params:
                param.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    largest = max(param.nbytes for param in params) if in_backward else 0
    value = (meter.peaks.peak_bytes - outside - largest) / sum(param.numel() for param in params)
    name = f"bytes per parameter, {bits}-bit" + ", in backward, less one gradient" * in_backward
    case = f"{shapes}, {'1 thr' if device == 'cpu' else device}"
    assert record(report, name, case, value, most=target if shapes == "gpt2" else None), value
