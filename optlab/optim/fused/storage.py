"""How a tensor lies in its storage. Kernels follow raw addresses, so this is checked first."""

from collections.abc import Iterable

import torch
from torch import Tensor

# Triton indexes within a filter with 32 bits.
_LARGEST_FILTER = 1 << 30


def check_allocated(tensors: Iterable[Tensor], what: str) -> None:
    """Raise ValueError if a tensor's storage was freed or shrunk, as FSDP and offloading do."""
    for tensor in tensors:
        if tensor.layout != torch.strided or not (span := tensor.numel()):
            continue
        if not tensor.is_contiguous():
            span = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        needed = (tensor.storage_offset() + span) * tensor.itemsize
        if (held := tensor.untyped_storage().nbytes()) < needed:
            raise ValueError(
                f"{what} of shape {tuple(tensor.shape)} needs {needed} bytes of storage and has "
                f"{held}: it was freed or resized, so restore it first"
            )


def filter_layout(weights: Tensor, grad: Tensor) -> tuple[int, int, int] | None:
    """A filter's positions, then the channels of each tensor, or 1 where that is contiguous.

    None if either is neither contiguous nor channels-last.
    """
    if weights.ndim < 3 or not 0 < weights.shape[1:].numel() <= _LARGEST_FILTER:
        return None
    channels = []
    for tensor in (weights, grad):
        if not (tensor.is_contiguous() or tensor.movedim(1, -1).is_contiguous()):
            return None
        channels.append(1 if tensor.is_contiguous() else tensor.shape[1])
    return weights.shape[2:].numel(), channels[0], channels[1]
