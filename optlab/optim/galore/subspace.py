"""Projecting a gradient into a low-rank subspace, and an update back."""

from dataclasses import dataclass

from torch import Size, Tensor


def rank_for(shape: Size, rank: int | str) -> int:
    """The rank, capped at the matrix's own. "auto" is a quarter of that, as in the paper's runs."""
    return max(1, min(shape) // 4) if isinstance(rank, str) else min(rank, *shape)


def basis_shapes(shape: Size, rank: int | str, proj_type: str) -> dict[str, tuple[int, int]]:
    """The bases that project a matrix of this shape, by side."""
    rows, columns = shape
    rank = rank_for(shape, rank)
    shapes = {"left": (rows, rank), "right": (rank, columns)}
    if proj_type == "full":
        return shapes
    if proj_type in ("std", "reverse_std"):
        proj_type = "right" if (rows >= columns) == (proj_type == "std") else "left"
    return {proj_type: shapes[proj_type]}


@dataclass(frozen=True)
class Subspace:
    """The subspace in which an update rule works. With no basis, nothing is projected."""

    left: Tensor | None = None
    right: Tensor | None = None
    scale: float = 1.0

    @property
    def is_whole(self) -> bool:
        return self.left is None and self.right is None

    def project(self, grad: Tensor) -> Tensor:
        if self.left is not None:
            grad = self.left.T @ grad
        if self.right is not None:
            grad = grad @ self.right.T
        return grad

    def add_to(self, weight: Tensor, update: Tensor, *, alpha: float) -> None:
        """Add `alpha * scale * (update projected back)` to `weight`.

        The product accumulates straight into the weight, so no full-size update ever exists.
        """
        alpha *= self.scale
        update = update.to(weight.dtype)  # The model may have been cast since the state was made.
        if self.right is not None:
            update = update if self.left is None else self.left @ update
            weight.addmm_(update, self.right, alpha=alpha)
        elif self.left is not None:
            weight.addmm_(self.left, update, alpha=alpha)
        else:
            weight.add_(update, alpha=alpha)
