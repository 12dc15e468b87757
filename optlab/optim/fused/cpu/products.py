"""Launching the bf16 matrix products of products.c."""

import ctypes

import torch
from torch import Tensor

from optlab.optim.fused.cpu.backend import torch_thread_pool
from optlab.optim.fused.cpu.build import library_or_reason

_SIDE = 32
# Under this many multiplications, waking other threads costs more than it saves.
_PARALLEL_FROM = 1 << 21


class _Operand(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("values", "packed")),
        *(
            (name, ctypes.c_int64)
            for name in ("rows", "matrix_stride", "row_stride", "depth_stride")
        ),
    )


class _Product(ctypes.Structure):
    _fields_ = (
        *((name, _Operand) for name in ("left", "right")),
        *((name, ctypes.c_void_p) for name in ("addend", "out")),
        *((name, ctypes.c_int64) for name in ("count", "depth", "symmetric")),
        *((name, ctypes.c_float) for name in ("alpha", "beta")),
    )


def is_available() -> bool:
    """Whether the kernel was built, and this processor has its instructions."""
    library = library_or_reason()
    return not isinstance(library, str) and bool(library.optlab_has_products())


def product(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    symmetric: bool = False,
) -> Tensor:
    """`alpha * a @ b + beta * addend` for stacks of bf16 matrices that are not empty.

    `a` and `b` are contiguous or transposes of contiguous stacks, and `addend` is contiguous. Of a
    `symmetric` result the lower triangle is computed, and mirrored.
    """
    library = library_or_reason()
    assert not isinstance(library, str)
    (count, rows, depth), columns, right = a.shape, b.shape[2], b.mT
    out = a.new_empty(count, rows, columns)
    same = (a.data_ptr(), a.shape, a.stride()) == (right.data_ptr(), right.shape, right.stride())
    packed_left = _room_to_pack(a)
    packed_right = packed_left if same else _room_to_pack(right)
    job = _Product(
        _Operand(a.data_ptr(), packed_left.data_ptr(), rows, *a.stride()),
        _Operand(right.data_ptr(), packed_right.data_ptr(), columns, *right.stride()),
        None if addend is None else addend.data_ptr(),
        *(out.data_ptr(), count, depth, symmetric, alpha, beta),
    )
    threads = torch.get_num_threads() if out.numel() * depth >= _PARALLEL_FROM else 1
    library.optlab_product(ctypes.byref(job), threads, torch_thread_pool())
    return out


def _room_to_pack(x: Tensor) -> Tensor:
    count, rows, depth = x.shape
    return x.new_empty(count, rows + -rows % _SIDE, depth + -depth % _SIDE)
