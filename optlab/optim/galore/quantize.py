"""Q-GaLore's affine quantizer: a scale and a zero point for each group of values."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_SMALLEST_RANGE = 1e-5


class Quantized(NamedTuple):
    """Flat codes, packed `8 // bits` to a byte; an fp32 scale and a uint8 zero point per group."""

    codes: Tensor
    scale: Tensor
    zero: Tensor


def quantize(
    values: Tensor, bits: int, group_size: int, generator: torch.Generator | None = None
) -> Quantized:
    """Round to the nearest code or, given a generator, up with the fraction's probability."""
    levels = 2**bits - 1
    groups = _rows(values.reshape(-1).float(), group_size)
    # The zero point is itself a code, so the range has to reach zero: otherwise a group that lies
    # on one side of it, as a first singular vector often does, would saturate.
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    scale = (high - low).clamp_(min=_SMALLEST_RANGE) / levels
    zero = (-low / scale).round_().clamp_(0, levels)
    steps = groups / scale
    if generator is None:
        steps.round_()
    else:
        steps.add_(torch.rand(steps.shape, generator=generator, device=steps.device)).floor_()
    codes = steps.add_(zero).clamp_(0, levels).view(-1)[: values.numel()].to(torch.uint8)
    return Quantized(_pack(codes, bits), scale.view(-1), zero.view(-1).to(torch.uint8))


def dequantize(stored: Quantized, bits: int, group_size: int, count: int) -> Tensor:
    """The `count` values, flat and in fp32."""
    groups = _rows(_unpack(stored.codes, bits)[:count], group_size).float()
    groups.sub_(stored.zero.unsqueeze(1)).mul_(stored.scale.unsqueeze(1))
    return groups.view(-1)[:count]


def _rows(flat: Tensor, width: int) -> Tensor:
    missing = -flat.numel() % width
    return (pad(flat, (0, missing)) if missing else flat).view(-1, width)


def _pack(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    return (_rows(codes, 8 // bits) << shifts).sum(1, dtype=torch.uint8)


def _unpack(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return ((packed.unsqueeze(1) >> shifts) & (2**bits - 1)).view(-1)
