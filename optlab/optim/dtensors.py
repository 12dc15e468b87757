"""Telling a DTensor from a plain tensor, and reaching its shard or its whole."""

import sys
from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    # The module is slow to import, and without it there can be no DTensor.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """The tensor that holds the memory: for a DTensor, this rank's shard itself and no view."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def gathered(tensor: Any) -> Tensor:
    """The whole tensor: for a DTensor, put together from every rank, so all of them must ask."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor
