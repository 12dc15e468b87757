"""The back ends' interface: the tensors of one kernel launch, and its arguments."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from optlab.optim.fused.rules import Rule

#: A float on the host, or a one-element tensor that stays on its device.
Number = float | Tensor
Sums = tuple[Number, Number]


class Kind(NamedTuple):
    """All that the tensors of one launch must share."""

    device: torch.device
    weight_dtype: torch.dtype
    grad_dtype: torch.dtype
    rounding: str
    bits: int
    stride: int
    #: Whether the weights or the gradients are channels-last filters.
    channels_last: bool = False


@dataclass(frozen=True)
class Batch:
    """For each tensor: its element count, the key of its random numbers, and its local state."""

    kind: Kind
    sizes: list[int]
    keys: list[int]
    states: list[MutableMapping[str, Tensor]]
    #: If channels-last: each tensor's `storage.filter_layout`.
    filters: list[tuple[int, int, int]] = field(default_factory=list)


class Call(NamedTuple):
    coefficients: Sequence[Number]
    #: Nothing is changed if this is given and not zero.
    skip: Tensor | None = None
    #: For Adam's bias correction, which follows each tensor's own step count.
    betas: tuple[float, float] = (0.0, 0.0)


#: Takes a batch's weights and gradients, which are contiguous unless its kind is channels-last.
KernelCall = Callable[[Sequence[Tensor], Sequence[Tensor], Call], Sums]


class Backend(NamedTuple):
    name: str
    prepare: Callable[[Rule, Batch], KernelCall]
