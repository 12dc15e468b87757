"""Resolving the options `data` and `val_data` to files."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optlab.catalog.option import canonical
from optlab.data import known
from optlab.data.cache import cached_digest, key_of
from optlab.errors import InputError, suggest
from optlab.files import path_from

TEXT_NAMES = {
    "python-manual": "python-manual",
    "shakespeare": "shakespeare",
    "tinyshakespeare": "shakespeare",
}
IMAGE_NAMES = {"digits": "digits", "fashion-mnist": "fashion-mnist"}

_FORMATS = {
    ".json": "jsonl",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".bin": "bin",
    ".npy": "npy",
    ".npz": "npz",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
}


@dataclass(frozen=True)
class Source:
    """A resolved data set."""

    name: str
    """A known name, or an absolute path."""
    format: str
    """text, jsonl, csv, parquet, bin, npy, npz, hdf5 or images; or a known set's name."""
    paths: tuple[Path, ...]
    content: str
    """A hash of the contents."""

    @property
    def digest(self) -> str:
        return f"{self.format}:{self.content}"


def find(value: str, names: Mapping[str, str], folder: Path = Path()) -> Source:
    """The built-in data set of that name, or else the file at that path from `folder`."""
    if name := built_in_name(value, names):
        return _named(name)
    path = path_from(folder, value)
    if path.is_dir():
        raise InputError(f"{path}: is a folder. Name one file.")
    if not path.is_file():
        hint = "" if Path(value).suffix else f" {suggest(value, dict.fromkeys(names.values()))}"
        raise InputError(
            f"'{value}' is not a built-in data set for this model, nor is {path} a file.{hint}"
        )
    form = _FORMATS.get(path.suffix.lower(), "text")
    return Source(str(path), form, (path,), cached_digest(path))


def built_in_name(value: str, names: Mapping[str, str]) -> str | None:
    return next((name for key, name in names.items() if canonical(key) == canonical(value)), None)


def _named(name: str) -> Source:
    if name == "python-manual":
        return Source(name, "text", (), hashlib.sha256(known.python_manual().encode()).hexdigest())
    if name == "shakespeare":
        return Source(name, "text", (known.SHAKESPEARE.find(),), known.SHAKESPEARE.sha256)
    if name == "digits":
        path = known.digits_file()
        return Source(name, name, (path,), cached_digest(path))
    paths = tuple(file.find() for file in known.FASHION_MNIST)
    return Source(name, name, paths, key_of([file.sha256 for file in known.FASHION_MNIST]))


@contextmanager
def open_hdf5(path: Path) -> Iterator[dict[str, Any]]:
    """An HDF5 file's datasets by their full names, unread."""
    try:
        import h5py
    except ImportError:
        raise InputError(f"{path}: reading HDF5 needs h5py. Run: pip install h5py") from None
    with ExitStack() as stack:
        try:
            file = stack.enter_context(h5py.File(path, "r"))
            names: list[Any] = []
            file.visit(names.append)
            # A name that is not UTF-8 comes as bytes.
            named = {name: file[name] for name in names if isinstance(name, str)}
            datasets = {name: x for name, x in named.items() if isinstance(x, h5py.Dataset)}
            for dataset in datasets.values():
                _ = dataset.dtype  # a damaged type is refused only when it is asked for
        except Exception as error:  # h5py turns the library's errors into many built-in ones.
            raise InputError(f"{path}: is not a readable HDF5 file: {error}") from None
        yield datasets


def read_rows(origin: Path | str, array: Any, start: int, count: int) -> Any:
    """Rows of an array or an HDF5 dataset. Corruption in HDF5 shows only on reading."""
    try:
        return array[start : start + count]
    except (OSError, MemoryError) as error:
        raise InputError(f"{origin}: cannot be read: {error}") from None
