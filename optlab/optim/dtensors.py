"""DTensor helpers: detecting one, and getting its local shard or its full tensor."""

import sys
from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    # The module is slow to import, and without it there can be no DTensor.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """The tensor that owns the memory. For a DTensor that is the local shard itself, not a view."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def gathered(tensor: Any) -> Tensor:
    """The full tensor. For a DTensor this is a collective, so every rank must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor
