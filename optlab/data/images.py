"""Labelled images in NCHW layout, split into training and validation sets."""

import gzip
import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from optlab.data.cache import Facts, FileArray, prepared
from optlab.data.source import IMAGE_NAMES, Source, find, open_hdf5, read_rows
from optlab.errors import InputError

_BLOCK_VALUES = 1 << 22
_MOST_CLASSES = 1 << 20
Labelled = tuple[Any, Any]
"""Images and labels, as NumPy arrays or HDF5 datasets."""

_KEYS = (("images", "labels"), ("x", "y"), ("image", "label"), ("data", "target"))
_TRAIN = ("train_{}", "{}_train", "train/{}", "{}")
_VAL = tuple(
    form.replace("train", split) for split in ("val", "valid", "test") for form in _TRAIN[:-1]
)


@dataclass(frozen=True)
class ImageSplit:
    """The rows of `images` and `labels` that make one split."""

    images: FileArray
    labels: FileArray
    rows: np.ndarray


@dataclass(frozen=True)
class ImageSet:
    train: ImageSplit
    val: ImageSplit
    shape: tuple[int, ...]
    """Channels, height and width."""
    classes: int
    mean: list[float]
    """Per channel over the training images, like `std`."""
    std: list[float]

    def model_shape(
        self, channels: int | None, resolution: int | None, patch: int = 1
    ) -> tuple[int, int, int]:
        """The model's input shape: the images' own, unless `channels` or `resolution` is set."""
        own, height, width = self.shape
        if channels not in (None, own) and own != 1:
            raise InputError(f"channels is {channels}, but the images have {own}. Set it to {own}.")
        height, width = resolution or height, resolution or width
        if height % patch or width % patch:
            raise InputError(
                f"patch is {patch}, which does not divide images of {height}x{width}. "
                "Change patch, or set resolution."
            )
        return channels or own, height, width

    def padded_classes(self, classes: int | None) -> int:
        if classes is not None and classes < self.classes:
            raise InputError(f"classes is {classes}, but the labels need {self.classes}. Raise it.")
        return classes or self.classes


def load(data: str, val_data: str | None = None) -> ImageSet:
    """The images that a workload's options name, converted once and kept in the cache."""
    sources = [find(name, IMAGE_NAMES) for name in (data, val_data) if name is not None]
    key = ["images", [source.digest for source in sources]]
    path, facts = prepared(key, lambda out: _write(sources, out))
    return stored(path, facts)


def stored(path: Path, facts: Facts) -> ImageSet:
    """The set in a cache file, which holds each split's images and then its labels."""
    shape, parts, last = tuple(facts["shape"]), [], FileArray(path, "u1", (0,))
    for count, dtype in facts["splits"]:
        images = last.followed_by(dtype, (count, *shape))
        last = images.followed_by("<i8", (count,))
        parts.append(ImageSplit(images, last, np.arange(count)))
    if len(parts) == 1:
        held = held_out(len(last))
        parts = [ImageSplit(images, last, np.flatnonzero(rows)) for rows in (~held, held)]
    return ImageSet(parts[0], parts[1], shape, facts["classes"], facts["mean"], facts["std"])


def held_out(count: int, one_in: int = 5) -> np.ndarray:
    """A fixed random share for validation, since files are often sorted by class."""
    # RandomState's stream, unlike Generator's, is the same in every release of NumPy.
    return np.random.RandomState(0).permutation(count) < max(count // one_in, 1)


@dataclass(frozen=True)
class _RawSplit:
    """Images and labels as a file has them."""

    origin: str
    images: Any
    labels: Any

    def shape(self) -> tuple[int, ...]:
        found = self.images.shape
        if self.images.dtype.kind not in "biuf" or self.images.ndim not in (2, 3, 4):
            raise InputError(
                f"{self.origin}: the images are {self.images.dtype} of shape {found}. They must "
                "be numbers of shape (N, H, W), (N, C, H, W), (N, H, W, C) or (N, features)."
            )
        if 0 in found:
            raise InputError(f"{self.origin}: is empty: the images have shape {found}")
        if self._channels_last:
            return (found[3], found[1], found[2])
        return (1, 1, *found[1:])[-3:]

    @property
    def _channels_last(self) -> bool:
        return self.images.ndim == 4 and self.images.shape[3] <= 4 < self.images.shape[1]

    @property
    def dtype(self) -> str:
        return "u1" if self.images.dtype == np.uint8 else "<f4"

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Chunks of channels-first images, each with its start index."""
        shape = self.shape()
        rows = max(_BLOCK_VALUES // math.prod(shape), 1)
        for start in range(0, len(self.images), rows):
            with np.errstate(over="ignore"):
                block = read_rows(self.origin, self.images, start, rows).astype(self.dtype)
            block = block.transpose(0, 3, 1, 2) if self._channels_last else block
            block = block.reshape(-1, *shape)
            if not (finite := np.isfinite(block).all((1, 2, 3))).all():
                place = start + int(np.argmin(finite))
                raise InputError(f"{self.origin}: image {place} holds NaN or infinity")
            yield start, block

    def class_numbers(self) -> np.ndarray:
        labels, count = self.labels, len(self.images)
        if labels.shape not in ((count,), (count, 1)) or labels.dtype.kind not in "biuf":
            raise InputError(
                f"{self.origin}: the labels are {labels.dtype} of shape {labels.shape}. "
                f"The {count} images need one class number each."
            )
        labels = read_rows(self.origin, labels, 0, count)
        values = labels.ravel().astype(np.float64)
        good = (values >= 0) & (values < _MOST_CLASSES) & (values == np.floor(values))
        if not good.all():
            place = int(np.argmin(good))
            raise InputError(
                f"{self.origin}: label {place} is {labels.ravel()[place]}. "
                "Classes are whole numbers, counted from 0."
            )
        return values.astype("<i8")


def _write(sources: list[Source], path: Path) -> Facts:
    with ExitStack() as stack:
        found = [
            [_RawSplit(source.name, *pair) for pair in stack.enter_context(_opened(source))]
            for source in sources
        ]
        splits = found[0] if len(found) == 1 else [found[0][0], found[1][-1]]
        return _convert(splits, path)


def _convert(splits: list[_RawSplit], path: Path) -> Facts:
    train, val = splits[0], splits[-1]
    shape = train.shape()
    if val.shape() != shape:
        raise InputError(
            f"{val.origin}: the validation images have shape {val.shape()}, "
            f"but those for training have {shape}"
        )
    labels = [split.class_numbers() for split in splits]
    if len(np.unique(labels[0])) < 2:
        raise InputError(f"{train.origin}: every image has the same label. Give two classes.")
    trains = ~held_out(len(labels[0])) if val is train else np.ones(len(labels[0]), bool)
    sums = np.zeros((2, shape[0]))
    with path.open("wb") as file:
        for split, numbers in zip(splits, labels, strict=True):
            for start, block in split.blocks():
                file.write(block.tobytes())
                if split is train:
                    values = block[trains[start : start + len(block)]].astype(np.float64)
                    sums += [values.sum((0, 2, 3)), np.square(values).sum((0, 2, 3))]
            file.write(numbers.tobytes())
    mean, square = sums / (trains.sum() * shape[1] * shape[2])
    std = np.sqrt(np.maximum(square - mean**2, 0))
    return {
        "shape": shape,
        "splits": [(len(split.images), split.dtype) for split in splits],
        "classes": max(int(numbers.max()) for numbers in labels) + 1,
        "mean": mean.tolist(),
        "std": np.where(std > 0, std, 1).tolist(),
    }


@contextmanager
def _opened(source: Source) -> Iterator[list[Labelled]]:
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
