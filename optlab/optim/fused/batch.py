"""The back ends' interface: the tensors of one kernel launch, and its arguments."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Batch:
    """For each tensor: its element count, the key of its random numbers, and its local state."""

    kind: Kind
    sizes: list[int]
    keys: list[int]
    states: list[MutableMapping[str, Tensor]]


class Call(NamedTuple):
    coefficients: Sequence[Number]
    #: Nothing is changed if this is given and not zero.
    skip: Tensor | None = None
    #: For Adam's bias correction, which follows each tensor's own step count.
    betas: tuple[float, float] = (0.0, 0.0)


#: Takes a batch's contiguous weights and gradients.
KernelCall = Callable[[Sequence[Tensor], Sequence[Tensor], Call], Sums]


class Backend(NamedTuple):
    name: str
    prepare: Callable[[Rule, Batch], KernelCall]
