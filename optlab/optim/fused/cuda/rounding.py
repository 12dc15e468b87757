# mypy: ignore-errors
"""Random numbers, and reading and writing weights. `../rounding.py` explains both.

Rounding is done on integers, so that it is the same on every GPU and in Triton's interpreter.
"""

import triton
import triton.language as tl

from optlab.optim.fused import rounding
from optlab.optim.fused.format import BLOCK as _BLOCK

BLOCK = tl.constexpr(_BLOCK)
GOLDEN = tl.constexpr(rounding.GOLDEN)
RMS_PERIOD = tl.constexpr(rounding.RMS_PERIOD)
FP16_NORMAL = tl.constexpr(rounding.FP16_NORMAL)
FP32, BF16, FP16 = map(tl.constexpr, range(3))
STOCHASTIC, CORRECTION, NEAREST = map(tl.constexpr, range(3))


@triton.jit
def bits_of(x):
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def from_bits(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def rms_dither(draws, BITS: tl.constexpr):
    lanes = tl.arange(0, BLOCK) % (RMS_PERIOD if BITS == 8 else BLOCK)
    return draws[:, None] + lanes.to(tl.uint32)[None, :] * GOLDEN


@triton.jit
def short_dither(draws):
    first = (draws >> 16).to(tl.int32)[:, None]
    return (first + tl.arange(0, BLOCK)[None, :] * (GOLDEN >> 16)) & 0xFFFF


@triton.jit
def pointer(address, dtype: tl.constexpr, WHOLE: tl.constexpr):
    """A WHOLE tile is full and aligned, which allows 16-byte accesses."""
    result = address.to(tl.pointer_type(dtype))
    if WHOLE:
        result = tl.multiple_of(result, 16)
    return result


@triton.jit
def load(address, dtype: tl.constexpr, offsets, mask, WHOLE: tl.constexpr):
    if WHOLE:
        values = tl.load(pointer(address, dtype, WHOLE) + offsets)
    else:
        values = tl.load(pointer(address, dtype, WHOLE) + offsets, mask=mask, other=0)
    return values


@triton.jit
def store(address, dtype: tl.constexpr, offsets, values, mask, WHOLE: tl.constexpr):
    if WHOLE:
        tl.store(pointer(address, dtype, WHOLE) + offsets, values.to(dtype))
    else:
        tl.store(pointer(address, dtype, WHOLE) + offsets, values.to(dtype), mask=mask)


@triton.jit
def _to_fixed(x, TYPE: tl.constexpr):
    size = bits_of(x)
    if TYPE == BF16:
        # CUDA's NaN has every low bit set, and a dither would carry it into the sign.
        fixed = tl.minimum(size, 0x7FC00000)
    else:
        small = bits_of(tl.abs(x) + 2.0**-14) - FP16_NORMAL
        fixed = tl.minimum(tl.where(size < FP16_NORMAL, small, size - (112 << 23)), 0x7C00 << 13)
        fixed = tl.where(size > 0x7F800000, 0x7E00 << 13, fixed)
    return fixed


@triton.jit
def _from_fixed(fixed, TYPE: tl.constexpr):
    if TYPE == FP16:
        small = bits_of(from_bits(fixed + FP16_NORMAL) - 2.0**-14)
        size = tl.where(fixed < 1 << 23, small, fixed + (112 << 23))
        fixed = tl.where(fixed >= 0x7C00 << 13, fixed | 0x7F800000, size)
    return fixed


@triton.jit
def load_values(
    address,
    at,
    correction,
    offsets,
    mask,
    TYPE: tl.constexpr,
    MODE: tl.constexpr,
    WHOLE: tl.constexpr,
):
    """Weights or gradients, in fp32. They lie `at` these offsets, and corrections at `offsets`."""
    DROPPED: tl.constexpr = 16 if TYPE == BF16 else 13
    if TYPE == FP32:
        x = load(address, tl.float32, at, mask, WHOLE)
    elif MODE == CORRECTION:
        half = load(address, tl.int16, at, mask, WHOLE).to(tl.int32)
        rest = load(correction, tl.int8, offsets, mask, WHOLE).to(tl.int32)
        fixed = tl.maximum(((half & 0x7FFF) << DROPPED) + (rest << (DROPPED - 8)), 0)
        x = from_bits(_from_fixed(fixed, TYPE) | (half & 0x8000) << 16)
    elif TYPE == BF16:
        x = from_bits(load(address, tl.int16, at, mask, WHOLE).to(tl.int32) << 16)
    else:
        x = load(address, tl.float16, at, mask, WHOLE).to(tl.float32)
    return x


@triton.jit
def store_weights(
    address,
    at,
    correction,
    offsets,
    mask,
    x,
    draws,
    TYPE: tl.constexpr,
    MODE: tl.constexpr,
    WHOLE: tl.constexpr,
):
    DROPPED: tl.constexpr = 16 if TYPE == BF16 else 13
    if TYPE == FP32:
        store(address, tl.float32, at, x, mask, WHOLE)
    else:
        fixed = _to_fixed(x, TYPE)
        if MODE == STOCHASTIC:
            half = (fixed + (short_dither(draws) >> (16 - DROPPED))) >> DROPPED
        elif MODE == NEAREST:
            half = (fixed + ((1 << (DROPPED - 1)) - 1) + (fixed >> DROPPED & 1)) >> DROPPED
        else:
            fine = (fixed + (short_dither(draws) >> (24 - DROPPED))) >> (DROPPED - 8)
            half = (fine + 128) >> 8
            store(correction, tl.int8, offsets, fine, mask, WHOLE)
        sign = x.to(tl.int32, bitcast=True) >> 16 & 0x8000
        if TYPE == FP16 and MODE == STOCHASTIC:
            sign = sign & (half + 0x7FFF)  # Zero is positive.
        store(address, tl.int16, at, half | sign, mask, WHOLE)
