"""Counter-based random numbers, and rounding to half-precision weights, in plain torch.

A dither is a uniform whole number, a function of the seed, the parameter's index, its step count
and the element's position. Each block draws one hash, and its elements step from there by the
golden ratio. So every element's dither is uniform and new at each step, which is what keeps
rounding unbiased, and it costs one addition.

Weights are rounded as integers. A magnitude in *fixed* form is the 16-bit pattern followed by the
bits that the cast drops. Adding a dither to those bits and truncating is stochastic rounding; the
correction term is the first eight of them.
"""

from typing import TypeVar

import torch
from torch import Tensor

from optlab.optim.fused.format import BLOCK

GOLDEN = 0x9E3779B9
WEIGHT_STREAM, RMS_STREAM, MOMENTUM_STREAM = 1, 0x2C1B3C6D, 0x297A2D39
RMS_PERIOD = 16
FP16_NORMAL = 0x38800000  # 2^-14
_WORD = 0xFFFFFFFF

Word = TypeVar("Word", int, Tensor)


def mix(x: Word) -> Word:
    """The finaliser of MurmurHash3. Tensors are int64 and hold 32 bits."""
    x = x & _WORD
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _WORD
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _WORD
    return x ^ (x >> 16)


def tensor_key(seed: int, index: int) -> int:
    return mix(mix(seed ^ (seed >> 32)) + (index + 1) * RMS_STREAM)


def block_draws(key: int, step: int, blocks: Tensor) -> Tensor:
    """One hash for each block index."""
    return mix(mix(key + step * GOLDEN) + blocks)


def dither(draws: Tensor, stream: int) -> Tensor:
    """A row of 32-bit dithers for each draw."""
    return (draws[:, None] * stream + torch.arange(BLOCK, device=draws.device) * GOLDEN) & _WORD


def rms_dither(draws: Tensor, bits: int) -> Tensor:
    """At 8 bits, where a code is a small step, sixteen dithers repeat along the block."""
    row = dither(draws, RMS_STREAM)
    return row[:, :RMS_PERIOD].repeat(1, BLOCK // RMS_PERIOD) if bits == 8 else row


def short_dither(draws: Tensor, stream: int) -> Tensor:
    """The same with 16 bits, which is enough for all but the slowly moving second moment."""
    lanes = torch.arange(BLOCK, device=draws.device)
    return ((draws[:, None] * stream >> 16) + lanes * (GOLDEN >> 16)) & 0xFFFF


def bits_of(x: Tensor) -> Tensor:
    """The bits of fp32 magnitudes, as int64. They sort as the magnitudes do."""
    return x.view(torch.int32).long() & 0x7FFFFFFF


def from_bits(bits: Tensor) -> Tensor:
    return bits.int().view(torch.float32)


def root(x: Tensor) -> Tensor:
    """The correctly rounded square root. torch's fp32 one can be an ulp off on the CPU."""
    return x.double().sqrt().float() if x.is_cpu else x.sqrt()


def fma(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    """`a * b + c` in fp32, rounded once on the CPU as a fused multiply-add rounds it."""
    if not a.is_cpu:
        return a * b + c
    b, c = (torch.as_tensor(x, dtype=torch.float32, device="cpu").double() for x in (b, c))
    product = a.double() * b
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    # An inexact sum takes its odd neighbour, which is never a tie in fp32 (rounding to odd).
    side = error * total
    return ((total.view(torch.int64) - (side < 0).long()) | (side.abs() > 0)).view(c.dtype).float()


def _dropped_bits(dtype: torch.dtype) -> int:
    return 16 if dtype == torch.bfloat16 else 13


def _to_fixed(x: Tensor, dtype: torch.dtype) -> Tensor:
    size = bits_of(x)
    if dtype == torch.bfloat16:
        return size.clamp(max=0x7FC00000)
    # Adding 2^-14 gives fp16's subnormal numbers the spacing of its first normal ones.
    small = bits_of(x.abs() + 2.0**-14) - FP16_NORMAL
    fixed = torch.where(size < FP16_NORMAL, small, size - (112 << 23)).clamp(max=0x7C00 << 13)
    return torch.where(x.isnan(), 0x7E00 << 13, fixed)


def _from_fixed(fixed: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bfloat16:
        return from_bits(fixed)
    small = from_bits(fixed + FP16_NORMAL) - 2.0**-14
    size = torch.where(fixed < 1 << 23, small, from_bits(fixed + (112 << 23)))
    return torch.where(fixed >= 0x7C00 << 13, from_bits(fixed | 0x7F800000), size)


def widen(weights: Tensor, correction: Tensor | None) -> Tensor:
    """Weights in fp32, with their correction term if they have one."""
    if correction is None:
        return weights.float()
    dropped, half = _dropped_bits(weights.dtype), weights.view(torch.int16).long()
    fixed = ((half & 0x7FFF) << dropped) + correction.long() * (1 << (dropped - 8))
    # Only a weight that was overwritten with zero can come out negative.
    size = _from_fixed(fixed.clamp(min=0), weights.dtype)
    return torch.where(half < 0, -size, size)


def narrow(
    x: Tensor, dtype: torch.dtype, rounding: str, noise: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Round fp32 values to a 16-bit `dtype`, with short dithers as `noise`.

    Returns the weights and any correction term.
    """
    dropped, fixed, correction = _dropped_bits(dtype), _to_fixed(x, dtype), None
    if rounding == "stochastic":
        half = (fixed + (noise >> (16 - dropped))) >> dropped
        if dtype == torch.float16:  # The C kernels' quickest way gives no negative zero.
            x = x.masked_fill(half == 0, 0)
    elif rounding == "nearest":
        half = (fixed + (1 << (dropped - 1)) - 1 + (fixed >> dropped & 1)) >> dropped
    else:
        fine = (fixed + (noise >> (24 - dropped))) >> (dropped - 8)
        half = (fine + 128) >> 8
        correction = (fine - (half << 8)).to(torch.int8)
    return torch.where(x.signbit(), half - 0x8000, half).short().view(dtype), correction
