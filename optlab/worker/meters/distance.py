"""How far one tensor is from another."""

import math

import torch
from torch import Tensor

_CHUNK = 2**22


def relative_error(found: Tensor, reference: Tensor, floor: float = 0.0) -> float:
    """|found - reference| / max(|reference|, floor), in the Euclidean norm and in float64.

    Places where the reference is not finite, such as masked logits, are left out. The error is
    infinite for another shape, and for NaN or infinity anywhere else.
    """
    if found.shape != reference.shape:
        return math.inf
    wide = torch.complex128 if reference.is_complex() else torch.float64
    gap = size = 0.0
    for ours, theirs in zip(
        *(x.cpu().flatten().split(_CHUNK) for x in (found, reference)), strict=True
    ):
        kept = theirs.isfinite()
        theirs = theirs[kept].to(wide)
        gap = math.hypot(gap, torch.linalg.vector_norm(ours[kept].to(wide) - theirs).item())
        size = math.hypot(size, torch.linalg.vector_norm(theirs).item())
    if not math.isfinite(gap):
        return math.inf
    return gap / (max(size, floor) or 1.0)
