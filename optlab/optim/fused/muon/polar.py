"""Orthogonalising stacks of matrices with five Newton-Schulz rounds, and balancing their rows.

A round maps each singular value x to a x + b x^3 + c x^5. For a matrix that is far from square,
the Gram form (Dao-AILab/gram-newton-schulz) runs several rounds on the small matrix X X^T alone.
In 16 bits that diverges over five rounds, so it starts again from X after the second.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optlab.optim.fused.cpu import products

Round = tuple[float, float, float]

# Amsel and others, arXiv 2505.16932. The margin keeps rounding errors from growing.
_MARGIN = 1.05
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
)
COEFFICIENTS: dict[str, tuple[Round, ...]] = {
    "polar-express": tuple(
        (a / _MARGIN, b / _MARGIN**3, c / _MARGIN**5) for a, b, c in _POLAR_EXPRESS
    ),
    "classic": ((3.4445, -4.7750, 2.0315),) * 5,
}
DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
#: Smaller matrices are not scaled up in full, so updates fade once the gradients are zero.
LEAST_NORM = 1e-7
ROW_BETA = 0.95


def torch_product(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    symmetric: bool = False,
) -> Tensor:
    """The reference for `products.product`. It gains nothing from symmetry."""
    if addend is None:
        return torch.bmm(a, b) if alpha == 1 else torch.bmm(a, b).mul_(alpha)
    return torch.baddbmm(addend, a, b, alpha=alpha, beta=beta)


class Method(NamedTuple):
    """How one device multiplies."""

    dtype: torch.dtype
    product: Callable[..., Tensor] = torch_product
    #: The aspect ratio above which the Gram form takes fewer operations.
    gram_above: float = 1.5


def choose_method(dtype: str, device: torch.device, backend: str) -> Method:
    """bf16 where the hardware has instructions for it. Emulated, it is far slower than fp32."""
    native = False
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    elif device.type == "cpu" and backend not in ("cpu-avx2", "cpu-portable"):
        wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
        native = wide and torch.cpu._is_avx512_bf16_supported()
    chosen = DTYPES.get(dtype, torch.bfloat16 if native else torch.float32)
    # With AMX, torch's products use instructions many times wider than our kernel's.
    ours = backend == "cpu-avx512" and products.is_available()
    if chosen == torch.bfloat16 and ours and not torch.cpu._is_amx_tile_supported():
        return Method(chosen, products.product, gram_above=1.2)
    return Method(chosen)


def orthogonalize(x: Tensor, rounds: Sequence[Round], method: Method) -> Tensor:
    """Approximate the polar factors of a contiguous stack of matrices, which is overwritten."""
    # The largest value goes first, since the squares of finite values may overflow.
    peak = torch.maximum(x.amax((1, 2), keepdim=True), -x.amin((1, 2), keepdim=True))
    x.div_(peak.clamp(min=LEAST_NORM))
    norm = _row_squares(x, 2).sum(1, keepdim=True).sqrt()
    x.div_(norm.clamp(min=1).to(x.dtype))

    product, tall = method.product, x.shape[1] > x.shape[2]

    def gram(x: Tensor) -> Tensor:
        return product(x.mT, x, symmetric=True) if tall else product(x, x.mT, symmetric=True)

    if max(x.shape[1:]) > method.gram_above * min(x.shape[1:]):
        for segment in (rounds[:2], rounds[2:]):
            q = _gram_rounds(gram(x), segment, product)
            x = product(x, q) if tall else product(q, x)
            del q
        return x
    for a, b, c in rounds:
        z = gram(x)
        z = product(z, z.mT, z, alpha=c, beta=b, symmetric=True)
        x = product(x, z, x, beta=a) if tall else product(z, x, x, beta=a)
    return x


def _gram_rounds(r: Tensor, rounds: Sequence[Round], product: Callable[..., Tensor]) -> Tensor:
    """The Q for which Q X is X after these rounds, from R = X X^T. All are polynomials in R."""
    q = None
    for number, (a, b, c) in enumerate(rounds, 1):
        z = product(r, r.mT, r, alpha=c, beta=b, symmetric=True)
        # Added to Z before it is rounded, a I would take Z's digits. So each product adds it.
        if q is None:
            q = z.clone()
            q.diagonal(dim1=1, dim2=2).add_(a)
        else:
            q = product(q, z, q, beta=a, symmetric=True)
        if number < len(rounds):
            r = product(r, z, r, beta=a, symmetric=True)
            r = product(z, r, r, beta=a, symmetric=True)
    assert q is not None
    return q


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
