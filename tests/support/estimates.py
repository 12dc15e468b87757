"""Estimating one cell in this process."""

from dataclasses import replace

from support.trials import cell, host

from optlab.worker.estimate.peaks import estimate

SHORT = {"steps": 3, "batch_size": 4, "eval_samples": 4, "eval_every": 0}


def target(device="cpu", memory=None, capability=(8, 9)):
    if device == "cuda":
        halves = ("bfloat16", "float16")
        return replace(
            host(), device=device, memory_bytes=memory, capability=capability, native_dtypes=halves
        )
    return replace(host(), device=device, memory_bytes=memory)


def estimated(workload, train=None, on=None, **axes):
    found = estimate(cell(workload, SHORT | (train or {}), **axes), on or target())
    assert found.memory_reason is None, found.memory_reason
    return found
