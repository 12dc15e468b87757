"""The buffers that CPU kernels hold while they run, measured by running each kernel once."""

import math
import os
from contextlib import suppress
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._pytree import tree_leaves

from optlab.worker.estimate.calls import OperatorCall, TensorLayout
from optlab.worker.estimate.timeline import Block, Span

_MARK = "optlab::call"
_MOST_BYTES = 2**29
_MOST_PRODUCTS = 2**31
_MOST_COPIES = 16
"""No kernel is taken to need more than this many times its inputs."""
_MEASURED: dict[OperatorCall, int] = {}


def scratch(call: OperatorCall) -> Block:
    """It has no size until `measure_scratch` gives it one."""
    return Block(0, call=call)


def gloo_scratch(operator: str, args: Any) -> Block:
    """gloo gathers into a buffer of its own, and scatters from a copy. NCCL needs neither."""
    whole = args[0] if "allgather" in operator else args[1] if "reduce_scatter" in operator else []
    return Block(sum(each.nbytes for each in tree_leaves(whole)))


def measure_scratch(span: Span) -> None:
    """Give their sizes to the calls that could make the peak. Very large ones are left out."""
    levels = span.levels()
    peak = max(levels, default=0)
    near = [
        block
        for (block, sign, _), level in zip(span.events, levels, strict=True)
        if block.call and sign > 0 and _matters(block.call, peak - level, peak)
    ]
    _measure([call for call in dict.fromkeys(each.call for each in near) if call not in _MEASURED])
    for block in near:
        block.size = _MEASURED[block.call]


def _matters(call: OperatorCall, below_peak: int, peak: int) -> bool:
    sizes = [each.size for each in call.args if isinstance(each, TensorLayout)]
    multiplies = "mm" in call.func.name() or "conv" in call.func.name()
    products = math.prod(sorted(sizes)[-2:]) ** 0.75 / 8 if multiplies else 0
    affordable = sum(sizes) <= _MOST_BYTES and products <= _MOST_PRODUCTS
    return affordable and _MOST_COPIES * sum(sizes) > below_peak + peak // 1000


def _zeros(layout: TensorLayout) -> torch.Tensor:
    memory = torch.zeros(layout.size // layout.dtype.itemsize, dtype=layout.dtype)
    return memory.as_strided(layout.shape, layout.stride)


def _measure(calls: list[OperatorCall]) -> None:
    if not calls:
        return
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        for call in calls:
            args, kwargs = call.arguments(_zeros, "cpu")
            with record_function(_MARK), suppress(RuntimeError, ValueError, IndexError):
                kept = call.func(*args, **kwargs)
            args = kwargs = kept = None  # type: ignore[assignment]  # noqa: F841
    events = profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((x.start_ns(), x.nbytes()) for x in events if x.name() == "[memory]")
    marks = sorted((x.start_ns(), x.end_ns()) for x in events if x.name() == _MARK)
    for call, (start, end) in zip(calls, marks, strict=True):
        level = highest = 0
        for time, change in changes:
            if start <= time <= end:
                level += change
                highest = max(highest, level)
        _MEASURED[call] = highest - level
