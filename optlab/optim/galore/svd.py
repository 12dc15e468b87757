"""The leading singular vectors of a gradient, exact or randomized."""

import torch
from torch import Tensor

_OVERSAMPLING = 8
_POWER_ITERATIONS = 1


def exact_svd(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The top left (m x rank) and right (rank x n) singular vectors, in at least fp32."""
    left, _, right = torch.linalg.svd(_widened(matrix), full_matrices=False)
    # A slice would keep the whole factor alive in the optimizer's state.
    return left[:, :rank].clone(), right[:rank].clone()


def randomized_svd(matrix: Tensor, rank: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Like `exact_svd`, by subspace iteration (Halko, Martinsson and Tropp, arXiv 0909.4061).

    `torch.svd_lowrank` draws from the global generator, which would change dropout masks and break
    exact resume.
    """
    matrix = _widened(matrix)
    wide = matrix.shape[0] < matrix.shape[1]
    tall = matrix.T if wide else matrix
    columns = tall.shape[1]
    shape = (columns, min(rank + _OVERSAMPLING, columns))
    sketch = torch.randn(shape, generator=generator, dtype=tall.dtype, device=tall.device)
    span = torch.linalg.qr(tall @ sketch).Q
    for _ in range(_POWER_ITERATIONS):
        span = torch.linalg.qr(tall @ torch.linalg.qr(tall.T @ span).Q).Q
    # Transposed, because LAPACK is quicker on a tall matrix than on a wide one.
    outer, inner = exact_svd(tall.T @ span, rank)
    left, right = span @ inner.T, outer.T.contiguous()
    # The moments outlive a refresh, so the sketch must not decide which way a vector points.
    signs = left.gather(0, left.abs().argmax(0, keepdim=True)).sign()
    left, right = left * signs, right * signs.T
    return (right.T, left.T) if wide else (left, right)


def _widened(matrix: Tensor) -> Tensor:
    return matrix.to(torch.promote_types(matrix.dtype, torch.float32))
