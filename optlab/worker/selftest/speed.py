"""The device's best rates, and our kernels' steps beside them and beside torch's fused AdamW."""

import math
from typing import Any

import torch
from torch import nn

from optlab import catalog
from optlab.optim import create
from optlab.schema.selftest import CheckOutcome
from optlab.worker.meters.clock import seconds_of
from optlab.worker.meters.storage import dtype_name, state_of, total_bytes
from optlab.worker.meters.throughput import copy_bytes_per_second, matmul_flops_per_second
from optlab.worker.process.host import describe_host
from optlab.worker.selftest.kernels import native_backend

_REFERENCE = "adamw-fused"
_CPU_SIDE, _CPU_TENSORS = 256, 96
_ACCELERATOR_SIDE, _ACCELERATOR_TENSORS = 2048, 32
_SPARE_BYTES_PER_PARAMETER = 96
"""Four times what the largest state takes, with its weights and gradients."""
_ROUNDS, _ROUND_SECONDS, _MOST_STEPS = 3, 0.03, 20
_TITLES = ["optimizer", "weights", "ms a step", "speed over torch's", "GB/s", "of the copy's"]


def measure_rates(device: torch.device) -> CheckOutcome:
    rates = [f"a copy moves {copy_bytes_per_second(device) / 1e9:,.1f} GB/s"]
    for name in ("float32", *describe_host(device).native_dtypes):
        flops = matmul_flops_per_second(device, getattr(torch, name))
        rates.append(f"a {name} matmul reaches {(flops or 0) / 1e12:,.3g} TFLOP/s")
    return CheckOutcome(status="measured", detail="; ".join(rates))


def measure_steps(device: torch.device, *names: str) -> CheckOutcome:
    if isinstance(backend := native_backend(device), CheckOutcome):
        return backend
    side, count = _CPU_SIDE, _CPU_TENSORS
    if device.type != "cpu":
        room = (describe_host(device).memory_bytes or 0) // _SPARE_BYTES_PER_PARAMETER
        side = _ACCELERATOR_SIDE
        count = max(1, min(_ACCELERATOR_TENSORS, room // side**2))
    bandwidth, table = copy_bytes_per_second(device), [_TITLES]
    for dtype in (torch.float32, torch.bfloat16):
        values = torch.randn(side, side, device=device).mul_(0.02).to(dtype)
        timed = {name: _time_step(name, values, count) for name in (_REFERENCE, *names)}
        for name, (seconds, moved) in timed.items():
            speed, rate = timed[_REFERENCE][0] / seconds, moved / seconds
            figures = f"{1e3 * seconds:,.2f} {speed:.2f}x {rate / 1e9:,.1f} {rate / bandwidth:.0%}"
            table.append([name, dtype_name(dtype), *figures.split()])
    detail = (
        f"{backend} on {count} matrices of {side} x {side}, beside torch's fused AdamW and a copy "
        f"at {bandwidth / 1e9:,.1f} GB/s. GB/s counts one read of the gradients, and one read and "
        "write of the weights and state"
    )
    return CheckOutcome(status="measured", detail=detail, table=table)


def _time_step(name: str, values: torch.Tensor, count: int) -> tuple[float, int]:
    """The best seconds for a step, and the bytes that it must move."""
    params = [nn.Parameter(values.clone()) for _ in range(count)]
    for param in params:
        param.grad = values.flip(0)
    # Under one constant gradient, an estimate of the step size would overflow.
    bounded = "growth_rate" in catalog.find("optimizer", name).options
    options: dict[str, Any] = {"growth_rate": 1.02} if bounded else {}
    optimizer = create(name, [{"params": params}], **options)
    optimizer.step()  # which compiles, and creates the state

    def seconds_each(steps: int) -> float:
        return seconds_of(lambda: [optimizer.step() for _ in range(steps)], values.device) / steps

    best = seconds_each(1)
    for _ in range(_ROUNDS if best < _ROUNDS * _ROUND_SECONDS else 0):
        best = min(best, seconds_each(min(_MOST_STEPS, math.ceil(_ROUND_SECONDS / best))))
    return best, 3 * total_bytes(params) + 2 * total_bytes(state_of(optimizer))
