"""Launching the C kernels."""

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from optlab.optim.fused.batch import Batch, Call, Sums
from optlab.optim.fused.cpu.build import library_or_reason
from optlab.optim.fused.format import DTYPES, ROUNDINGS
from optlab.optim.fused.rules import COEFFICIENTS, RULES, Rule
from optlab.optim.fused.table import Table

INSTRUCTION_SETS = ("portable", "avx2", "avx512")
CHUNK = 16384
# Under this many elements, waking other threads costs more than it saves.
PARALLEL_FROM = 4 * CHUNK


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("rows", "owners", "sums")),
        *((name, ctypes.c_int64) for name in ("row_count", "chunk_count", "stride")),
        *((name, ctypes.c_int32) for name in ("rule", "weight_type", "grad_type")),
        *((name, ctypes.c_int32) for name in ("rounding", "bits", "counts_step")),
        *((name, ctypes.c_double) for name in ("beta1", "beta2")),
        ("c", ctypes.c_float * COEFFICIENTS),
    )


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that the kernels can use on this machine, slowest first."""
    library = library_or_reason()
    if isinstance(library, str):
        return ()
    return INSTRUCTION_SETS[: library.optlab_best_instructions() + 1]


@cache
def torch_thread_pool() -> ctypes.c_void_p | None:
    """The entry point of the OpenMP runtime that torch itself uses, if it uses one."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p)
    except (OSError, AttributeError):
        return None


class CpuLauncher:
    """Runs one rule over one batch, in one call of the C library."""

    def __init__(self, instructions: str, rule: Rule, batch: Batch) -> None:
        library = library_or_reason()
        assert not isinstance(library, str)
        self._run = library.optlab_run
        self._instructions = INSTRUCTION_SETS.index(instructions)
        self._table = table = Table(rule, batch, CHUNK)
        self._sums = array("d", [0, 0]) * (len(table.owners) if rule.sums else 0)
        self._job = _Job(
            rows=table.rows.buffer_info()[0],
            owners=table.owners.buffer_info()[0],
            sums=self._sums.buffer_info()[0] if rule.sums else None,
            row_count=table.count,
            chunk_count=len(table.owners),
            stride=table.stride,
            rule=RULES.index(rule),
            weight_type=DTYPES.index(batch.kind.weight_dtype),
            grad_type=DTYPES.index(batch.kind.grad_dtype),
            rounding=ROUNDINGS.index(batch.kind.rounding),
            bits=batch.kind.bits,
            counts_step=rule.counts_step,
        )

    def __call__(self, weights: Sequence[Tensor], grads: Sequence[Tensor], call: Call) -> Sums:
        if call.skip is not None and call.skip.item():
            return 0.0, 0.0
        self._table.point_at(weights, grads)
        job = self._job
        job.beta1, job.beta2 = call.betas
        job.c[: len(call.coefficients)] = [float(value) for value in call.coefficients]
        threads = torch.get_num_threads() if self._table.elements >= PARALLEL_FROM else 1
        totals = (ctypes.c_double * 2)()
        self._run(ctypes.byref(job), self._instructions, threads, torch_thread_pool(), totals)
        return totals[0], totals[1]
