# mypy: ignore-errors
"""The 8-bit and 4-bit codes of the moments. `../codes.py` explains the format."""

import triton
import triton.language as tl

from optlab.optim.fused import codes
from optlab.optim.fused.cuda.rounding import BLOCK, bits_of, from_bits, load, store

RMS_FLOOR = tl.constexpr(codes.RMS_FLOOR)
SCALE_FLOOR = tl.constexpr(codes.SCALE_FLOOR)
RMS_CEILING = tl.constexpr(codes.RMS_CEILING)
SCALE_CEILING = tl.constexpr(codes.SCALE_CEILING)
#: Its last bit is worth 2^-16, so a short dither becomes its fraction.
BITS_OF_128 = tl.constexpr(0x43000000)


@triton.jit
def _byte_offsets(ROWS: tl.constexpr, BITS: tl.constexpr):
    WIDTH: tl.constexpr = BLOCK * BITS // 8
    return tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def load_codes(
    address,
    count,
    SIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    BITS: tl.constexpr,
    WHOLE: tl.constexpr,
):
    """The codes of a tile of `count` elements, as int32."""
    offsets = _byte_offsets(ROWS, BITS)
    mask = offsets * (8 // BITS) < count
    if SIGNED:
        byte = load(address, tl.int8, offsets, mask, WHOLE).to(tl.int32)
        if BITS == 4:
            byte = tl.interleave(byte << 28 >> 28, byte >> 4)
    else:
        byte = load(address, tl.uint8, offsets, mask, WHOLE).to(tl.int32)
        if BITS == 4:
            byte = tl.interleave(byte & 15, byte >> 4)
    return byte


@triton.jit
def store_codes(address, count, code, ROWS: tl.constexpr, BITS: tl.constexpr, WHOLE: tl.constexpr):
    offsets = _byte_offsets(ROWS, BITS)
    if BITS == 4:
        early, late = tl.split(tl.reshape(code, (ROWS, BLOCK // 2, 2)))
        code = early & 15 | late << 4
    store(address, tl.int8, offsets, code, offsets * (8 // BITS) < count, WHOLE)


@triton.jit
def decode_rms(code, grids):
    shift = grids & 31
    below = (grids - shift) - (1 << shift)
    return from_bits(tl.where(code > 0, below[:, None] + (code << shift[:, None]), 0))


@triton.jit
def encode_rms(rms, noise, BITS: tl.constexpr):
    TOP: tl.constexpr = (1 << BITS) - 1
    value = bits_of(rms)
    overflow = value > RMS_CEILING
    peak = tl.max(tl.where(overflow, 0, value), 1)
    # With no other live value, the ceiling stands in.
    alone = (peak < RMS_FLOOR) & (tl.max(value, 1) > RMS_CEILING)
    peak = tl.where(alone, RMS_CEILING, peak)
    value = tl.minimum(value, peak[:, None])
    live = value >= RMS_FLOOR
    high = tl.maximum(peak, RMS_FLOOR)
    low = tl.minimum(tl.min(tl.where(live, value, 0x7FFFFFFF), 1), high)
    # The exponent of a whole number gives its length in bits.
    ratio = tl.minimum((high - low) // (TOP - 2), 1 << 22) | 64
    shift = (bits_of(ratio.to(tl.float32)) >> 23) - 126
    first = tl.maximum(low >> shift, ((high - 1) >> shift) + 1 - (TOP - 1))
    low = first << shift
    if BITS == 4:
        value = tl.where(live, tl.maximum(value, low[:, None]), 0)
    fraction = (noise >> (32 - shift).to(tl.uint32)[:, None]).to(tl.int32)
    code = (value - (low - (1 << shift))[:, None] + fraction) >> shift[:, None]
    return tl.maximum(code, 0), low | shift


@triton.jit
def _fit_scale(peak, TOP: tl.constexpr, REACH: tl.constexpr):
    size = from_bits(tl.maximum(peak, SCALE_FLOOR))
    # An approximate quotient could take the largest value past the top code.
    factor = tl.div_rn(tl.full(size.shape, REACH, tl.float32), size)
    return tl.where(peak < SCALE_FLOOR, 0.0, size / TOP), tl.where(peak < SCALE_FLOOR, 0.0, factor)


@triton.jit
def encode_linear(x, noise, BITS: tl.constexpr):
    TOP: tl.constexpr = (1 << (BITS - 1)) - 1
    scales, factor = _fit_scale(tl.max(bits_of(x), 1), TOP, TOP - 2.0**-15)
    return tl.fma(x, factor[:, None], from_bits(noise | BITS_OF_128)).to(tl.int32) - 128, scales


@triton.jit
def decode_squared(code, scales):
    x = code.to(tl.float32)
    return x * tl.abs(x) * scales[:, None]


@triton.jit
def encode_squared(x, g, noise, BITS: tl.constexpr, KEEPS_SIGN: tl.constexpr):
    TOP: tl.constexpr = (1 << (BITS - 1)) - 1
    peak = tl.minimum(tl.max(bits_of(x), 1), SCALE_CEILING)
    if KEEPS_SIGN:
        peak = tl.maximum(peak, SCALE_FLOOR)
    scales, factor = _fit_scale(peak, TOP * TOP, TOP * TOP)
    size = tl.abs(x) * factor[:, None]
    size = tl.where(size < TOP * TOP, size, TOP * TOP)
    low = tl.floor(tl.sqrt(size))
    up = size - low * low >= (noise + 1).to(tl.float32) * 2.0**-16 * (low + low + 1)
    code = tl.minimum(low.to(tl.int32) + up.to(tl.int32), TOP)
    if KEEPS_SIGN:
        code = tl.maximum(code, ((g == 0) & (x != 0)).to(tl.int32))
    return tl.where(x < 0, -code, code), scales
