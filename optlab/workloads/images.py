"""Samples of labelled images, and the workload that classifies them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from optlab.data.images import ImageSet, ImageSplit
from optlab.workloads.batches import ArrayDataset, TensorTuple, collate
from optlab.workloads.workload import Workload


class Images(ArrayDataset):
    """Images with channels first, standardised as the training set is, and their labels."""

    def __init__(self, images: ImageSet, part: ImageSplit) -> None:
        self.part = part
        self.mean, self.std = np.array([images.mean, images.std], np.float32)[..., None, None]

    def __len__(self) -> int:
        return len(self.part.rows)

    def fetch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        rows = self.part.rows[indices]
        pixels = (np.asarray(self.part.images.array[rows]) - self.mean) / self.std
        return pixels, np.array(self.part.labels.array[rows], np.int64)


def fit(images: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """Resize images and repeat a grey channel. This runs in the model, so the loader stays fast."""
    if images.shape[2:] != shape[1:]:
        images = F.interpolate(images, shape[1:], mode="nearest")
    return images.expand(-1, shape[0], -1, -1)


def _logits(model: Any, batch: TensorTuple) -> Tensor:
    return model(batch[0])


def _loss(model: Any, batch: TensorTuple) -> Tensor:
    return F.cross_entropy(_logits(model, batch).float(), batch[1])


def _metrics(model: Any, batch: TensorTuple) -> dict[str, Tensor]:
    return {"accuracy": (_logits(model, batch).argmax(-1) == batch[1]).float().mean()}


def classifier_workload(
    model: nn.Module, images: ImageSet, blocks: Sequence[nn.Module]
) -> Workload:
    """Batches are `(images, labels)`."""
    return Workload(
        model,
        _loss,
        Images(images, images.train),
        Images(images, images.val),
        metrics=_metrics,
        predict=_logits,
        collate=collate,
        blocks=blocks,
    )
