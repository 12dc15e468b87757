"""The disk cache of prepared data and of large files' hashes, and arrays that are read from it."""

import hashlib
import json
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from optlab.errors import InputError
from optlab.files import cache_folder, file_digest, replacing, write_text

_VERSION = 1
"""Part of every key, so a release that prepares data differently never reads older entries."""
_LARGE_BYTES = 1 << 21
_MIN_AGE_SECONDS = 2

Facts = dict[str, Any]
MAP_FROM_BYTES = 64 << 20


def key_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def prepared(key: Any, write: Callable[[Path], Facts]) -> tuple[Path, Facts]:
    """The cached file for a key and its metadata. On a miss, `write` creates both.

    Concurrent processes wait for the first one. A corrupt entry is rebuilt.
    """
    path = cache_folder() / "prepared" / f"{key_of([_VERSION, key])}.bin"
    if (facts := _read_metadata(path)) is not None:
        return path, facts
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if (facts := _read_metadata(path)) is None:
                with replacing(path) as temporary:
                    temporary.touch()
                    facts = write(temporary)
                entry = {"bytes": path.stat().st_size, "facts": facts}
                write_text(path.with_suffix(".json"), json.dumps(entry))
    except OSError as error:
        raise unwritable(error) from None
    return path, facts


def unwritable(error: OSError) -> InputError:
    return InputError(
        f"{cache_folder()}: the cache cannot be written: {error.strerror or error}. "
        "Set OPTLAB_CACHE to a folder that can."
    )


def _read_metadata(path: Path) -> Facts | None:
    try:
        entry = json.loads(path.with_suffix(".json").read_bytes())
        return dict(entry["facts"]) if path.stat().st_size == entry["bytes"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def cached_digest(path: Path, digest: Callable[[Path], str] = file_digest) -> str:
    """A file's hash. For a large file it is cached by size and modification time."""
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    # A file written just now can change again within the same tick of the file system's clock.
    if status.st_size < _LARGE_BYTES or time.time() - status.st_mtime < _MIN_AGE_SECONDS:
        return digest(path)
    stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = cache_folder() / "digests" / key_of([str(path.resolve()), digest.__name__, stamp])
    with suppress(OSError, ValueError):
        if len(known := note.read_text("ascii")) == 64:
            return known
    found = digest(path)
    with suppress(OSError):
        write_text(note, found)
    return found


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
