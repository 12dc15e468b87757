"""Launching the Newton-Schulz kernel of polar.c."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from optlab.optim.fused.cpu.backend import torch_thread_pool
from optlab.optim.fused.cpu.build import library_or_reason

#: The kernel pads both sides of a matrix to a multiple of this.
TILE = 32
# A smaller matrix is not worth sharing among threads.
_SHARED_FROM = 128 * 128


class _Polar(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("stack", "room")),
        *((name, ctypes.c_int64) for name in ("count", "rows", "columns", "gram_form")),
        *((name, ctypes.c_int64) for name in ("workers", "threads_each")),
        ("pool", ctypes.c_void_p),
        ("least_norm", ctypes.c_double),
        ("rounds", ctypes.c_float * 3 * 5),
    )


def is_available() -> bool:
    """Whether the kernel was built, and this processor has its instructions."""
    library = library_or_reason()
    return not isinstance(library, str) and bool(library.optlab_has_polar())


def padded(length: int) -> int:
    return length + -length % TILE


def orthogonalize(
    stack: Tensor, rounds: Sequence[tuple[float, ...]], least_norm: float, *, gram_form: bool
) -> Tensor:
    """In place, for a contiguous stack of bf16 matrices that is not empty."""
    library = library_or_reason()
    assert not isinstance(library, str)
    (count, rows, columns), threads = stack.shape, torch.get_num_threads()
    # Each thread takes whole matrices, unless that would leave some idle for long.
    apart = rows * columns < _SHARED_FROM or -count % threads <= count // 8
    workers, threads_each = (min(count, threads), 1) if apart else (1, threads)
    short, long = sorted(map(padded, (rows, columns)))
    room = stack.new_empty(workers, 3 * short * long + 4 * short * short)
    job = _Polar(
        *(stack.data_ptr(), room.data_ptr(), count, rows, columns, gram_form),
        *(workers, threads_each, torch_thread_pool(), least_norm, tuple(rounds)),
    )
    library.optlab_polar(ctypes.byref(job))
    return stack
