"""The Vision Transformer (Dosovitskiy et al., 2021)."""

from typing import Any

import torch
from torch import Tensor, nn

from optlab.data import images
from optlab.workloads.images import classifier_workload, fit
from optlab.workloads.transformer import TransformerBlock, initialize
from optlab.workloads.workload import Workload


class ViT(nn.Module):
    def __init__(
        self,
        *,
        shape: tuple[int, int, int],
        classes: int,
        patch: int,
        depth: int,
        heads: int,
        width: int,
        dropout: float = 0.0,
        attention: str = "auto",
    ) -> None:
        super().__init__()
        self.shape, self.patch = shape, patch
        self.stem = nn.Linear(shape[0] * patch**2, width)
        self.class_token = nn.Parameter(torch.zeros(width))
        self.positions = nn.Embedding(1 + (shape[1] // patch) * (shape[2] // patch), width)
        self.blocks = nn.ModuleList(
            TransformerBlock(
                width, heads, bias=True, dropout=dropout, causal=False, kernel=attention
            )
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)
        initialize(self)

    def forward(self, pixels: Tensor) -> Tensor:
        grid = fit(pixels, self.shape).unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch))
        x = self.stem(grid.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2))
        x = torch.cat([self.class_token.expand(x.shape[0], 1, -1).to(x.dtype), x], 1)
        x = x + self.positions(torch.arange(x.shape[1], device=x.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x[:, 0]))


def build(
    *,
    size: str,
    data: str,
    val_data: str | None = None,
    classes: int | None = None,
    channels: int | None = None,
    resolution: int | None = None,
    patch: int,
    **options: Any,
) -> Workload:
    """The catalog has already turned `size` into the other options."""
    found = images.load(data, val_data)
    shape = found.model_shape(channels, resolution, patch)
    model = ViT(shape=shape, classes=found.padded_classes(classes), patch=patch, **options)
    return classifier_workload(model, found, list(model.blocks))
