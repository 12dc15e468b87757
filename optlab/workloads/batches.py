"""Datasets that fetch a whole batch in one array operation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from optlab.data.summary import Summary

TensorTuple = tuple[Tensor, ...]


class Stacked(Sequence[TensorTuple]):
    """An already collated batch, which a collate function can still index sample by sample."""

    def __init__(self, batch: TensorTuple) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return len(self.batch[0])

    def __getitem__(self, index: Any) -> Any:
        return tuple(column[index] for column in self.batch)


def collate(samples: Any) -> TensorTuple:
    return samples.batch if isinstance(samples, Stacked) else tuple(default_collate(samples))


class ArrayDataset(Dataset[TensorTuple]):
    """Its tensors come from NumPy, so they are on the CPU whatever torch's default device is."""

    summary: Summary | None = None
    """Of a training set whose records may have been cut."""
    warning: str | None = None
    """A doubt about how its file was read."""

    def __len__(self) -> int:
        raise NotImplementedError

    def fetch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        """New arrays, each with a row for every index."""
        raise NotImplementedError

    def __getitems__(self, indices: Sequence[int]) -> Stacked:
        rows = np.asarray(indices, np.int64)
        if rows.min() < 0 or rows.max() >= len(self):
            raise IndexError(f"indices must be from 0 to {len(self) - 1}")
        return Stacked(tuple(map(torch.from_numpy, self.fetch(rows))))

    def __getitem__(self, index: int) -> TensorTuple:
        return self.__getitems__([index + len(self) if index < 0 else index])[0]


def is_plain(data: Any, joined_by: Any) -> bool:
    """Whether batches come from our own code alone, which has no state and draws no numbers."""
    ours = type(data).__module__.startswith(f"{__package__}.")
    return ours and isinstance(data, ArrayDataset) and joined_by is collate
