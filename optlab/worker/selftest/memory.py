"""The memory meter against allocations of known sizes."""

import torch

from optlab.schema.selftest import CheckOutcome, judged
from optlab.worker.meters.devices import Device
from optlab.worker.meters.memory import memory_meter

_UNIT = 2**24
"""CUDA's allocator gives a block of this size a segment of its own, and rounds nothing."""
_TOLERANCE_BYTES = 2**16


def allocate(size: int, device: torch.device) -> object:
    return torch.empty(size, dtype=torch.uint8, device=device)


def check_memory_meter(device: torch.device) -> CheckOutcome:
    counters = Device(device)
    if counters.has_queue and not counters.has_counters:
        detail = f"the allocator of {device.type} keeps no peak, so trials report none"
        return CheckOutcome(status="skipped", detail=detail)
    others = counters.allocated_bytes() if counters.has_queue else 0
    meter, held = memory_meter(device), [allocate(_UNIT, device)]

    allocate(9 * _UNIT, device)  # freed before the step, so it must not count
    with meter.watching(lambda: _UNIT):
        meter.mark("data")
        held.append(allocate(2 * _UNIT, device))
        allocate(3 * _UNIT, device)
        meter.mark("forward")
        with meter.paused():
            allocate(5 * _UNIT, device)
        held.pop()
        meter.mark("backward")
    with meter.evaluating(lambda: _UNIT, last=True):
        allocate(7 * _UNIT, device)

    peaks, peak = meter.peaks, others + 6 * _UNIT
    due = {"peak_bytes": peak, "activation_bytes": 2 * _UNIT, "eval_peak_bytes": others + 8 * _UNIT}
    faults = [
        f"{name} is {found}, where {size} bytes were allocated"
        for name, size in due.items()
        if (found := getattr(peaks, name)) is None or abs(found - size) > _TOLERANCE_BYTES
    ]
    seen = "the peaks of a step and of an evaluation, and the activations, are what was allocated"
    if counters.has_queue:
        # Allocators may round up, but not by as much as was allocated outside the step.
        if not peak <= (peaks.reserved_bytes or 0) < peak + 3 * _UNIT:
            faults.append(f"reserved_bytes is {peaks.reserved_bytes} for a peak of {peak} bytes")
        if peaks.context_bytes is not None:
            seen += f"; {peaks.context_bytes / 1e6:,.0f} MB are in use outside the allocator"
    return judged(faults, seen)
