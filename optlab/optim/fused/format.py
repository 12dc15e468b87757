"""The stored format: which tensors a parameter's state holds. Every back end shares it.

Elements are taken in row-major order, whatever the parameter's strides, in blocks of `BLOCK`. The
last block may be short. `codes.py` and `rounding.py` say what the stored bits mean.
"""

from dataclasses import dataclass
from functools import cache

import torch

VERSION = 1
BLOCK = 128
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ROUNDINGS = ("stochastic", "correction", "nearest")


@dataclass(frozen=True)
class Field:
    """One tensor of a parameter's state."""

    name: str
    dtype: torch.dtype
    #: Elements of the parameter for each stored value.
    per: int = 1
    #: Whether it has the parameter's shape. Otherwise it is flat.
    shaped: bool = False
    #: Whether it starts as a copy of the weights. Otherwise it starts at zero.
    from_weights: bool = False

    def length(self, numel: int) -> int:
        return -(-numel // self.per)


CORRECTION = Field("correction", torch.int8, shaped=True)


@cache
def momentum_fields(bits: int) -> tuple[Field, ...]:
    return (
        Field("momentum_codes", torch.uint8, per=8 // bits),
        Field("momentum_scales", torch.float32, per=BLOCK),
    )


@cache
def adam_fields(bits: int) -> tuple[Field, ...]:
    return (
        *momentum_fields(bits),
        Field("rms_codes", torch.uint8, per=8 // bits),
        Field("rms_grids", torch.int32, per=BLOCK),
    )


@cache
def float_field(name: str, *, every: int = 1, from_weights: bool = False) -> Field:
    """fp32 state, for every element or for a strided sample of them."""
    return Field(name, torch.float32, per=every, shaped=every == 1, from_weights=from_weights)
