"""The 8-bit and 4-bit codes of the moments, in plain torch. Tensors have one row for each block.

Every code is rounded stochastically, to one of its two neighbours and without bias. Rounding to the
nearest would freeze a moment whenever a step changes it by less than half a code, and with
beta2 = 0.999 that is nearly every step.

**Second moment.** Its square root, the *rms*, is stored as an fp32 number with its low `shift` bits
dropped, counted from the block's smallest. A block's *grid* holds that smallest value, with the
shift in its low five bits. The shift is the least that spans the block, so similar values get fine
steps and a block that spans sixteen decades loses none of them. Grids are nested and do not move
with the block's maximum, so an unchanged value is not rounded twice. Code 0 is zero. An rms whose
square would overflow is replaced by the block's largest other one.

**Adam's momentum** is stored as the quotient `m / (rms + eps)` that the step has just applied,
coded linearly up to the block's largest. Its error is then a fixed share of the *update*, however
much the gradients in a block differ, and rounding the rms does not disturb it.

**Momentum alone** (Lion, SGD) has no rms to normalise by. It is `code * |code| * scale`, which at 8
bits reaches down to 1/16129 of the block's largest. Lion moves by the sign alone, so a weight keeps
moving long after its last gradient. Where its gradient is zero, it is never rounded down to zero.
"""

import torch
from torch import Tensor

from optlab.optim.fused.rounding import bits_of, fma, from_bits, root

# Smaller values become zero. That keeps dead elements from widening a grid without end, and keeps
# subnormal numbers, which are slow, out of the arithmetic.
RMS_FLOOR = 0x26800000  # 2^-50
SCALE_FLOOR = 0x21800000  # 2^-60
# Larger values could overflow when they are decoded and used.
RMS_CEILING = 0x5F000000  # 2^63
SCALE_CEILING = 0x7F7F0000
MIN_SHIFT, MAX_SHIFT = 7, 23


def unpack(stored: Tensor, bits: int, *, signed: bool) -> Tensor:
    """Flat bytes to flat int64 codes. At 4 bits the earlier code is in the low half."""
    codes = stored.long()
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=1).flatten()
    sign = 1 << (bits - 1) if signed else 0
    return (codes ^ sign) - sign


def pack(codes: Tensor, bits: int) -> Tensor:
    codes = codes.flatten() & ((1 << bits) - 1)
    return (codes[::2] | codes[1::2] << 4 if bits == 4 else codes).to(torch.uint8)


def decode_rms(codes: Tensor, grids: Tensor) -> Tensor:
    shift, low = grids.long()[:, None] & 31, grids.long()[:, None] & ~31
    return from_bits(torch.where(codes > 0, low + ((codes - 1) << shift), 0))


def encode_rms(rms: Tensor, bits: int, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the codes and the grids."""
    value, top = bits_of(rms), (1 << bits) - 1
    cap = value.masked_fill(value > RMS_CEILING, 0).amax(1, keepdim=True)
    value = torch.where(value > RMS_CEILING, cap.masked_fill(cap < RMS_FLOOR, RMS_CEILING), value)
    live = value >= RMS_FLOOR
    high = value.amax(1, keepdim=True).clamp(min=RMS_FLOOR)
    low = torch.where(live, value, high).amin(1, keepdim=True)
    # Two codes are spare, since both ends may round outwards.
    ratio = (high - low) // (top - 2)
    shifts = torch.arange(MIN_SHIFT, MAX_SHIFT, device=rms.device)
    shift = MIN_SHIFT + (ratio >> shifts > 0).sum(1, keepdim=True)
    # Fifteen codes may not span a block. Its smallest values are then raised, never lowered: too
    # small an rms would make too large an update.
    first = torch.maximum(low >> shift, ((high + (1 << shift) - 1) >> shift) - (top - 1))
    first = torch.where(live.any(1, keepdim=True), first, RMS_FLOOR >> MIN_SHIFT)
    if bits == 4:
        value = torch.where(live, torch.maximum(value, first << shift), 0)
    codes = (((value + (noise >> (32 - shift))) >> shift) - first + 1).clamp(min=0)
    return codes, (first << shift | shift).flatten().int()


def _fit_scale(peak: Tensor, top: float, reach: float) -> tuple[Tensor, Tensor]:
    """The scale to store, and the factor that takes the largest magnitude to `reach`."""
    dead = bits_of(peak) < SCALE_FLOOR
    scale, factor = peak / torch.full_like(peak, top), torch.full_like(peak, reach) / peak
    return scale.masked_fill(dead, 0).flatten(), factor.masked_fill(dead, 0)


def decode_linear(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.float() * scales[:, None]


def encode_linear(x: Tensor, bits: int, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scales. `noise` holds short dithers."""
    top = (1 << (bits - 1)) - 1
    # Just short of the top code, so that no dither carries past it.
    scales, factor = _fit_scale(x.abs().amax(1, keepdim=True), top, top - 2.0**-15)
    # Adding 128 makes the sum positive, so that truncating it rounds down.
    return fma(x, factor, 128 + noise * 2.0**-16).nan_to_num(128).long() - 128, scales


def decode_squared(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes * codes.abs()).float() * scales[:, None]


def encode_squared(
    momentum: Tensor, bits: int, noise: Tensor, keep_sign: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scales. `noise` holds short dithers.

    Where `keep_sign` is true, only zero is stored as zero.
    """
    top = (1 << (bits - 1)) - 1
    least = 0 if keep_sign is None else SCALE_FLOOR
    peak = from_bits(bits_of(momentum).amax(1, keepdim=True).clamp(least, SCALE_CEILING))
    scales, factor = _fit_scale(peak, top * top, top * top)
    size = (momentum.abs() * factor).nan_to_num(top * top, top * top)
    low = root(size).floor()
    # No chance is zero, or a value far below the first code would now and then be raised to it.
    up = size - low * low >= (noise + 1).float() * 2.0**-16 * (2 * low + 1)
    codes = (low.long() + up).clamp(max=top)
    if keep_sign is not None:
        codes = codes.maximum(keep_sign & (momentum != 0))
    return torch.where(momentum < 0, -codes, codes), scales
