"""How fast a device moves memory and multiplies matrices, at its best."""

import math

import torch

from optlab.worker.meters.clock import seconds_of
from optlab.worker.meters.devices import keeping_random_state

_CPU_BYTES, _ACCELERATOR_BYTES = 2**27, 2**29
"""The size of each buffer. The two together exceed most caches."""
_COPIES = 5
_CPU_SIDE, _ACCELERATOR_SIDE = 512, 4096
_ROUNDS, _ROUND_SECONDS, _MOST_PRODUCTS = 3, 0.005, 20


def copy_bytes_per_second(device: torch.device) -> float:
    """Bytes read plus bytes written in the fastest of a few copies of a large tensor."""
    size = _CPU_BYTES if device.type == "cpu" else _ACCELERATOR_BYTES
    source = torch.ones(size // 4, dtype=torch.float32, device=device)
    target = source.clone()  # so that no timed copy is the first to touch a page
    return 2 * size / min(seconds_of(lambda: target.copy_(source), device) for _ in range(_COPIES))


def matmul_flops_per_second(
    device: torch.device, dtype: torch.dtype, spare_bytes: float = math.inf
) -> float | None:
    """The best rate of a large square product, under the present TF32 flags.

    None if its two matrices would take more than `spare_bytes`: smaller ones would reach less.
    """
    side = _ACCELERATOR_SIDE
    if device.type == "cpu":  # so that each thread has about the same work
        side = _CPU_SIDE * round(torch.get_num_threads() ** (1 / 3))
    if 2 * side**2 * dtype.itemsize > spare_bytes:
        return None
    with keeping_random_state(device):  # constant values draw less power, and so run faster
        matrix = torch.randn(side, side, dtype=dtype, device=device)
    product = torch.empty_like(matrix)

    def seconds_each(count: int) -> float:
        def multiply() -> None:
            for _ in range(count):
                torch.mm(matrix, matrix, out=product)

        return seconds_of(multiply, device) / count

    best = seconds_each(1)  # which also loads the kernel
    for _ in range(_ROUNDS):
        best = min(best, seconds_each(min(_MOST_PRODUCTS, math.ceil(_ROUND_SECONDS / best))))
    return 2 * side**3 / best
