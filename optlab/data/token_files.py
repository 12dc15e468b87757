"""Files that already hold token ids: .bin, .npy and HDF5."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from optlab.data.cache import Facts, FileArray, prepared
from optlab.data.source import Source, open_hdf5, read_rows
from optlab.errors import InputError, suggest

FORMATS = ("bin", "npy", "hdf5")
_MOST_TOKENS = 1 << 24
"""No vocabulary is near this large, so such an id means that the file is misread."""
_BLOCK_VALUES = 1 << 24
_HEADER_BYTES = 1024
_HEADER_DTYPES = {20240520: "<u2", 20240801: "<u4"}
"""llm.c and modded-nanogpt start their shards with one of these numbers."""


def read(source: Source, *, dtype: str, field: str | None) -> tuple[FileArray, int]:
    """A file's tokens as one stream, and the vocabulary that they need."""
    path = source.paths[0]
    if source.format == "hdf5":
        copy, facts = prepared(
            ["tokens", source.digest, field], lambda out: _copy(path, field, out)
        )
        return FileArray(copy, "<u4", (facts["count"],)), facts["vocab"]
    stream = _npy(path) if source.format == "npy" else _bin(path, dtype)

    def scan(_: Path) -> Facts:
        return {"vocab": max(int(block.max()) for block in _blocks(path, stream.array)) + 1}

    return stream, prepared(["vocab", source.digest, stream.dtype], scan)[1]["vocab"]


def _bin(path: Path, dtype: str) -> FileArray:
    size, offset, code = path.stat().st_size, 0, np.dtype(dtype).newbyteorder("<").str
    with path.open("rb") as file:
        magic = int.from_bytes(file.read(4), "little")
    if magic in _HEADER_DTYPES and size >= _HEADER_BYTES:
        offset, code = _HEADER_BYTES, _HEADER_DTYPES[magic]
    count, left = divmod(size - offset, np.dtype(code).itemsize)
    if left:
        raise InputError(
            f"{path}: its {size:,} bytes are not a whole number of {np.dtype(code).name} tokens. "
            "Set token_dtype to the type that it was written with."
        )
    stream = FileArray(path, code, (count,), offset)
    sample = stream.split(min(count, 4096))[0].array
    # Wider ids read as 16 bits put their almost empty upper halves in every second place.
    if code == "<u2" and len(sample) >= 256 and sample[1::2].max() <= 3 < sample[::2].max():
        raise InputError(
            f"{path}: read as uint16, every second token is near zero. Set token_dtype to the "
            "type that it was written with, such as uint32 or int64."
        )
    return stream


def _npy(path: Path) -> FileArray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # NumPy parses the header as Python, with all of its errors.
        raise InputError(f"{path}: is not a readable .npy file of numbers: {error}") from None
    _require_ids(path, array)
    if not array.flags.c_contiguous:
        raise InputError(f"{path}: is in Fortran order. Save np.ascontiguousarray(tokens).")
    return FileArray(path, array.dtype.str, (array.size,), array.offset)


def _copy(path: Path, field: str | None, out: Path) -> Facts:
    with open_hdf5(path) as datasets, out.open("wb") as file:
        name = (field or (next(iter(datasets)) if len(datasets) == 1 else "tokens")).lstrip("/")
        if name not in datasets:
            hint = suggest(name, datasets) if datasets else "It holds none."
            raise InputError(f"{path}: has no dataset '{name}'. Set field. {hint}")
        _require_ids(path, datasets[name])
        vocab = 0
        for block in _blocks(path, datasets[name]):
            vocab = max(vocab, int(block.max()) + 1)
            file.write(block.astype("<u4").tobytes())
        return {"vocab": vocab, "count": int(datasets[name].size)}


def _require_ids(path: Path, array: Any) -> None:
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise InputError(
            f"{path}: holds {array.dtype} of shape {array.shape}. "
            "Token ids are integers, in one or two dimensions."
        )


def _blocks(path: Path, array: Any) -> Iterator[np.ndarray]:
    """The token ids in chunks, with their range checked."""
    if array.size == 0:
        raise InputError(f"{path}: is empty")
    row = math.prod(array.shape[1:])
    rows = max(_BLOCK_VALUES // row, 1)
    for start in range(0, len(array), rows):
        block = np.ravel(read_rows(path, array, start, rows))
        if block.min() < 0 or int(block.max()) >= _MOST_TOKENS:
            place = int(np.argmax((block < 0) | (block.astype(np.int64) >= _MOST_TOKENS)))
            hint = " Check token_dtype." if path.suffix.lower() == ".bin" else ""
            raise InputError(
                f"{path}: token {start * row + place:,} is {block[place]}, out of range.{hint}"
            )
        yield block
