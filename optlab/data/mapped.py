"""Arrays that are stored in files."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

MAP_FROM_BYTES = 64 << 20


@dataclass(frozen=True)
class FileArray:
    """An array at an offset in a file, read on first use and memory-mapped when large.

    Pickling sends the location and not the values, so loader processes share the file's pages.
    """

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return FileArray, tuple(getattr(self, field.name) for field in fields(self))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @cached_property
    def array(self) -> np.ndarray:
        if self.nbytes >= MAP_FROM_BYTES:
            return np.memmap(self.path, self.dtype, "r", self.offset, self.shape)
        values = np.fromfile(self.path, self.dtype, math.prod(self.shape), offset=self.offset)
        return values.reshape(self.shape)

    def split(self, rows: int) -> tuple["FileArray", "FileArray"]:
        """The first rows, and the rest."""
        head = replace(self, shape=(rows, *self.shape[1:]))
        rest = (len(self) - rows, *self.shape[1:])
        return head, replace(self, shape=rest, offset=self.offset + head.nbytes)

    def followed_by(self, dtype: str, shape: tuple[int, ...]) -> "FileArray":
        """The array that comes next in the same file."""
        return FileArray(self.path, dtype, shape, self.offset + self.nbytes)
