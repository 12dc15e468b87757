"""A residual multilayer perceptron on flattened images."""

import math

from torch import Tensor, nn

from optlab.data import images
from optlab.workloads.images import classifier_workload
from optlab.workloads.transformer import FeedForward
from optlab.workloads.workload import Workload


class ResidualBlock(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = FeedForward(width, bias=True, dropout=dropout)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.norm(x))


class MLP(nn.Module):
    def __init__(
        self, *, features: int, classes: int, depth: int, width: int, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.stem = nn.Linear(features, width)
        self.blocks = nn.ModuleList(ResidualBlock(width, dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.stem(pixels.flatten(1))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def build(
    *,
    size: str,
    data: str,
    val_data: str | None = None,
    classes: int | None = None,
    depth: int,
    width: int,
    dropout: float,
) -> Workload:
    """The catalog has already turned `size` into the other options."""
    found = images.load(data, val_data)
    model = MLP(
        features=math.prod(found.shape),
        classes=found.padded_classes(classes),
        depth=depth,
        width=width,
        dropout=dropout,
    )
    return classifier_workload(model, found, list(model.blocks))
