"""How much arithmetic a step does, beside what the device can do at best."""

from contextlib import suppress

import torch

from optlab.worker.meters.throughput import matmul_flops_per_second
from optlab.worker.train.run import Run


def flop_figures(run: Run, values_per_step: float, spare_bytes: int) -> dict[str, float | None]:
    """Fields of Timing. Measuring the peak takes no more memory than a step has just freed."""
    flops, peak = run.flops_per_value * values_per_step, None
    if flops and not run.recorder.emulated:
        dtype = run.autocast_dtype or run.weight_dtype
        with suppress(torch.OutOfMemoryError):  # a CUDA graph keeps its memory to itself
            peak = matmul_flops_per_second(run.device, dtype, spare_bytes)
    return {"flops_per_step": flops or None, "matmul_flops_per_second": peak}
