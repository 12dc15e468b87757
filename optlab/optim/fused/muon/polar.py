"""Orthogonalising stacks of matrices with five Newton-Schulz rounds, and balancing their rows.

A round maps each singular value x to a x + b x^3 + c x^5. For a matrix that is far from square,
the Gram form (Dao-AILab/gram-newton-schulz) runs several rounds on the small matrix X X^T alone.
Its rounding errors grow with each of them. In bf16, that library's segments of two and three rounds
double the largest singular value of an ill-conditioned matrix, and a matrix with a few dominant
rows can diverge. So here the first round is an ordinary one, and the others go in pairs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optlab.optim.fused.cpu import polar as cpu_polar

Round = tuple[float, float, float]

# A round diverges on singular values just above those that it was fitted for. Margins divide them
# first: in every round of Polar Express, and once more after the first pair in Gram form.
_MARGIN, _GRAM_MARGIN = 1.05, 1.15
# Amsel and others, arXiv 2505.16932.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
)


def _with_margin(coefficients: Round, margin: float) -> Round:
    a, b, c = coefficients
    return a / margin, b / margin**3, c / margin**5


COEFFICIENTS: dict[str, tuple[Round, ...]] = {
    "polar-express": tuple(_with_margin(each, _MARGIN) for each in _POLAR_EXPRESS),
    "classic": ((3.4445, -4.7750, 2.0315),) * 5,
}
DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
#: Smaller matrices are not scaled up in full, so updates fade once the gradients are zero.
LEAST_NORM = 1e-7
ROW_BETA = 0.95


class Method(NamedTuple):
    """How one device orthogonalises."""

    dtype: torch.dtype
    #: Whether it has the C kernel. Otherwise torch's batched products run.
    kernel: bool = False


def choose_method(dtype: str, device: torch.device, backend: str) -> Method:
    """bf16 where the hardware has instructions for it. Emulated, it is far slower than fp32."""
    native = False
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    elif device.type == "cpu" and backend not in ("cpu-avx2", "cpu-portable"):
        wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
        native = wide and torch.cpu._is_avx512_bf16_supported()
    chosen = DTYPES.get(dtype, torch.bfloat16 if native else torch.float32)
    ours = chosen == torch.bfloat16 and backend == "cpu-avx512" and cpu_polar.is_available()
    # With AMX, torch's products use instructions many times wider than our kernel's.
    return Method(chosen, ours and not torch.cpu._is_amx_tile_supported())


def orthogonalize(x: Tensor, rounds: Sequence[Round], *, kernel: bool = False) -> Tensor:
    """Approximate the polar factors of a contiguous stack of matrices, which is overwritten."""
    # From here on the Gram form takes fewer operations.
    gram_form = max(x.shape[1:]) > 1.5 * min(x.shape[1:])
    if gram_form:
        rounds = (*rounds[:3], _with_margin(rounds[3], _GRAM_MARGIN), rounds[4])
    if kernel:
        return cpu_polar.orthogonalize(x, rounds, LEAST_NORM, gram_form=gram_form)
    # The largest value goes first, since the squares of finite values may overflow.
    peak = torch.maximum(x.amax((1, 2), keepdim=True), -x.amin((1, 2), keepdim=True))
    x.div_(peak.clamp(min=LEAST_NORM))
    x.div_(_row_squares(x, 2).sum(1, keepdim=True).sqrt().clamp(min=1).to(x.dtype))

    tall = x.shape[1] > x.shape[2]
    for a, b, c in rounds[:1] if gram_form else rounds:
        z = x.mT @ x if tall else x @ x.mT
        z = torch.baddbmm(z, z, z, beta=b, alpha=c)
        x = torch.baddbmm(x, x, z, beta=a) if tall else torch.baddbmm(x, z, x, beta=a)
    for pair in (rounds[1:3], rounds[3:]) if gram_form else ():
        z = _two_rounds(x.mT @ x if tall else x @ x.mT, *pair)
        x = x @ z if tall else z @ x
    return x


def _two_rounds(r: Tensor, first: Round, second: Round) -> Tensor:
    """The Q for which Q X is X after two rounds, from R = X X^T. All are polynomials in R."""
    a, b, c = first
    z = torch.baddbmm(r, r, r, beta=b, alpha=c)
    # Added to Z before it is rounded, a I would take Z's digits. So these products add it.
    r = torch.baddbmm(r, r, z, beta=a)
    r = torch.baddbmm(r, z, r, beta=a)
    q = z
    q.diagonal(dim1=1, dim2=2).add_(a)
    a, b, c = second
    z = torch.baddbmm(r, r, r, beta=b, alpha=c)
    return torch.baddbmm(q, q, z, beta=a)


def _row_squares(x: Tensor, dim: int) -> Tensor:
    return torch.linalg.vector_norm(x, dim=dim, keepdim=True).float().square()


def row_factors(x: Tensor, averages: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """NorMuon (Li and others, arXiv 2510.05491), for a stack whose inputs lie along `dim`.

    Returns the factors that give all outputs updates of one size while each matrix keeps its norm,
    and the new running averages of the rows' squares.
    """
    squares = _row_squares(x, dim)
    averages = averages.view_as(squares).lerp(squares, 1 - ROW_BETA)
    weights = 1 / (averages + 1e-20)
    before, after = (each.sum((1, 2), keepdim=True) for each in (squares, squares * weights))
    return (weights * (before / (after + 1e-20))).sqrt(), averages.flatten(1)
