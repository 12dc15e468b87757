"""Samples of labelled images, and the workload that classifies them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optlab.data.images import ImageSet, ImageSplit
from optlab.workloads.batches import ArrayDataset, TensorTuple, collate
from optlab.workloads.workload import Workload


class Images(ArrayDataset):
    """Images with channels first, standardised as the training set is, and their labels."""

    def __init__(self, images: ImageSet, part: ImageSplit, numbers: Sequence[int] = ()) -> None:
        """`numbers` gives each class another output than its own number."""
        self.part, self.numbers = part, np.array(numbers or range(images.classes), np.int64)
        self.mean, self.std = np.array([images.mean, images.std], np.float32)[..., None, None]

    def __len__(self) -> int:
        return len(self.part.rows)

    def fetch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        rows = self.part.rows[indices]
        pixels = (np.asarray(self.part.images.array[rows]) - self.mean) / self.std
        return pixels, self.numbers[self.part.labels.array[rows]]


class StoredImages(Images):
    """The same samples with their pixels still in bytes, for the device to standardise."""

    def __init__(self, images: Images) -> None:
        self.part, self.mean, self.std = images.part, images.mean, images.std
        self.numbers = images.numbers
        self._statistics: dict[torch.device, Tensor] = {}

    def fetch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        rows = self.part.rows[indices]
        labels = self.numbers[self.part.labels.array[rows]]
        return np.asarray(self.part.images.array[rows]), labels

    def standardized(self, pixels: Tensor) -> Tensor:
        """What `Images` gives for them, on their device."""
        if (device := pixels.device) not in self._statistics:
            self._statistics[device] = torch.from_numpy(np.stack([self.mean, self.std])).to(device)
        mean, std = self._statistics[device]
        return pixels.float().sub_(mean).div_(std)


def with_stored_images(workload: Workload) -> Workload:
    """The workload with StoredImages, if nothing but the device would see the difference."""
    parts: list[Any] = [workload.train, workload.val]
    sees_host_batches = workload.collate is not collate or workload.count or workload.tokens
    if sees_host_batches or any(type(part) is not Images for part in parts):
        return workload
    train, val = parts
    alike = np.array_equal([train.mean, train.std], [val.mean, val.std])
    if not alike or any(part.part.images.array.dtype != np.uint8 for part in parts):
        return workload
    return replace(workload, train=StoredImages(train), val=StoredImages(val))


def fit(images: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """Resize images and repeat a grey channel. This runs in the model, so the loader stays fast."""
    if images.shape[2:] != shape[1:]:
        images = F.interpolate(images, shape[1:], mode="nearest")
    return images.expand(-1, shape[0], -1, -1)


def _logits(model: Any, batch: TensorTuple) -> Tensor:
    return model(batch[0])


def classifier_workload(
    model: nn.Module, images: ImageSet, blocks: Sequence[nn.Module]
) -> Workload:
    """Batches are `(images, labels)`."""
    return classifying(model, Images(images, images.train), Images(images, images.val), blocks)


def classifying(
    model: nn.Module,
    train: ArrayDataset,
    val: ArrayDataset,
    blocks: Sequence[nn.Module] | None,
    logits: Callable[[Any, TensorTuple], Tensor] = _logits,
) -> Workload:
    """A batch ends in its labels."""

    def loss(model: Any, batch: TensorTuple) -> Tensor:
        return F.cross_entropy(logits(model, batch).float(), batch[-1])

    def metrics(model: Any, batch: TensorTuple) -> dict[str, Tensor]:
        return {"accuracy": (logits(model, batch).argmax(-1) == batch[-1]).float().mean()}

    return Workload(
        model, loss, train, val, metrics=metrics, predict=logits, collate=collate, blocks=blocks
    )
