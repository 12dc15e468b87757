"""Switching TensorFloat-32 for the whole process, and observing whether fp32 operators round."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ALMOST_ONE = 1 + 2**-13
"""TF32 keeps 10 bits of an operand, and bf16 fewer, so both take this for 1."""
_SIDE, _SMALL_SIDE = 256, 32


def allow_tf32(allowed: bool) -> None:
    """cuDNN's flag is on by default, and a workload may have set any of them."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    # torch refuses to read the old flags unless they agree with the new, and libraries read both.
    backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    cudnn.allow_tf32 = allowed
    on_gpus = (backends.cuda.matmul, cudnn.conv, cudnn.rnn)
    for flags in (*on_gpus, mkldnn.matmul, mkldnn.conv, mkldnn.rnn):
        flags.fp32_precision = "tf32" if allowed else "ieee"


def rounding_operators(device: torch.device) -> list[str]:
    """Which of "matmuls" and "convolutions" round their fp32 operands there at present."""
    try:
        return _probe(device, _SIDE)
    except torch.OutOfMemoryError:
        pass
    return _probe(device, _SMALL_SIDE)


def _probe(device: torch.device, side: int) -> list[str]:
    square = torch.full((side, side), _ALMOST_ONE, device=device)
    found = ["matmuls"] if _is_rounded(square @ square, side) else []
    channels = side // 8
    kernel = torch.full((channels, channels, 3, 3), _ALMOST_ONE, device=device)
    output = F.conv2d(square.view(-1, channels, 16, 16), kernel)
    return [*found, "convolutions"] if _is_rounded(output, 9 * channels) else found


def _is_rounded(sums: Tensor, terms: int) -> bool:
    """Each term is 1 + 2**-12 in fp32. Half that excess allows for any order of summation."""
    return float(sums.mean()) / terms < _ALMOST_ONE
