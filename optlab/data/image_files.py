"""Opening each kind of image file as arrays of images and labels."""

import gzip
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from optlab.data.source import Source, open_hdf5
from optlab.errors import InputError

Labelled = tuple[Any, Any]
"""Images and labels, as NumPy arrays or HDF5 datasets."""

_KEYS = (("images", "labels"), ("x", "y"), ("image", "label"), ("data", "target"))
_TRAIN = ("train_{}", "{}_train", "train/{}", "{}")
_VAL = tuple(
    form.replace("train", split) for split in ("val", "valid", "test") for form in _TRAIN[:-1]
)


@contextmanager
def opened(source: Source) -> Iterator[list[Labelled]]:
    """The training split and, where the source has one, its validation split."""
    if source.format == "digits":
        table = np.loadtxt(source.paths[0], np.uint8, delimiter=",")
        yield [(table[:, :-1].reshape(-1, 8, 8), table[:, -1])]
    elif source.format == "fashion-mnist":
        images, labels, test_images, test_labels = map(_read_idx, source.paths)
        yield [(images, labels), (test_images, test_labels)]
    elif source.format == "npz":
        yield _splits(source, _read_npz(source.paths[0]))
    elif source.format == "hdf5":
        with open_hdf5(source.paths[0]) as datasets:
            yield _splits(source, datasets)
    else:
        raise InputError(f"{source.name}: images must be in an .npz, .h5 or .hdf5 file")


def _read_idx(path: Path) -> np.ndarray:
    raw = gzip.decompress(path.read_bytes())
    dimensions = raw[3]
    shape = np.frombuffer(raw, ">u4", dimensions, offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * dimensions).reshape(shape)


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path}: is not an .npz file. Write one with numpy.savez.")
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return {name: arrays[name] for name in arrays if _is_wanted(name)}
    except Exception as error:  # Those of zipfile, zlib and NumPy's header share no base.
        raise InputError(f"{path}: is not a readable .npz file of numbers: {error}") from None


def _is_wanted(name: str) -> bool:
    """Other entries, such as the names of the classes, may need unpickling."""
    forms = (*_TRAIN, *_VAL)
    return any(name.lower() == form.format(key) for form in forms for k in _KEYS for key in k)


def _splits(source: Source, arrays: Mapping[str, Any]) -> list[Labelled]:
    by_name = {name.lower(): array for name, array in arrays.items()}

    def first(forms: tuple[str, ...]) -> Labelled | None:
        for form in forms:
            for images, labels in _KEYS:
                if form.format(images) in by_name and form.format(labels) in by_name:
                    return by_name[form.format(images)], by_name[form.format(labels)]
        return None

    found = [split for split in (first(_TRAIN), first(_VAL)) if split is not None]
    if not found:
        raise InputError(f"{source.name}: needs arrays named 'images' and 'labels', or 'x' and 'y'")
    return found
