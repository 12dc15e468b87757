"""Images in a folder for each class, resized as a Hugging Face vision model expects them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from optlab.data.cache import Facts, prepared
from optlab.data.datasets import VALIDATION, files_in
from optlab.data.hub import Snapshot, first_line
from optlab.data.images import ImageSet, stored
from optlab.data.source import Source
from optlab.data.tables import progress_options
from optlab.errors import InputError

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")


def holds_images(folder: Path) -> bool:
    """Whether most of its files are images, which a data set's README with a figure is not."""
    return 2 * len(_images_in(folder)) > len(files_in(folder))


def load(
    sources: list[Source], model: Snapshot, config: Any, *, trust_remote_code: bool
) -> tuple[ImageSet, list[str]]:
    """The images and their classes' names. Pixels are kept in the cache as bytes."""
    size, channels = getattr(config, "image_size", 224), getattr(config, "num_channels", 3)
    key = ["image folders", [s.digest for s in sources], model.files_digest, size, channels]

    def write(path: Path) -> Facts:
        resize, statistics = _resizer(model, size, channels, trust_remote_code)
        return _write(path, _split_folders(sources), resize, channels) | statistics

    path, facts = prepared(key, write)
    return stored(path, facts), facts["names"]


def _images_in(folder: Path) -> list[Path]:
    return [path for path in files_in(folder) if path.suffix.lower() in _SUFFIXES]


def _split_folders(sources: list[Source]) -> list[Path]:
    def splits(folder: Path) -> list[Path]:
        inside = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
        if "train" not in inside or not any(x.is_dir() for x in inside["train"].iterdir()):
            return [folder]  # "train" may be a class, beside "car"
        return [inside[name] for name in ("train", *VALIDATION) if name in inside][:2]

    found = [splits(source.paths[0]) for source in sources]
    return found[0] if len(found) == 1 else [found[0][0], found[1][-1]]


def _resizer(
    model: Snapshot, size: Any, channels: int, trust_remote_code: bool
) -> tuple[Callable[[Any], np.ndarray], Facts]:
    """A function from an image to bytes with channels first, and the bytes' mean and deviation."""
    if not (model.folder / "preprocessor_config.json").exists():
        height, width = (size, size) if isinstance(size, int) else size

        def resize(image: Any) -> np.ndarray:
            return np.atleast_3d(image.resize((width, height))).transpose(2, 0, 1)

        return resize, {"mean": [127.5] * channels, "std": [127.5] * channels}
    from transformers import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(
            model.folder, trust_remote_code=trust_remote_code
        )
    except Exception as error:
        cause = first_line(error)
        raise InputError(f"{model.name}: its image processor cannot be loaded: {cause}") from None

    def process(image: Any) -> np.ndarray:
        pixels = processor(image, do_rescale=False, do_normalize=False)["pixel_values"][0]
        return np.asarray(pixels).round().clip(0, 255)

    scale = processor.rescale_factor if processor.do_rescale else 1
    normalizes = getattr(processor, "do_normalize", False)
    given = (processor.image_mean, processor.image_std) if normalizes else (0, 1)
    mean, std = (np.broadcast_to(each, channels) / scale for each in given)
    if processor.do_rescale and getattr(processor, "rescale_offset", False):
        mean = mean + 1 / scale
    if getattr(processor, "include_top", False):  # EfficientNet divides by the deviation again
        std = std * processor.image_std
    return process, {"mean": mean.tolist(), "std": std.tolist()}


def _write(
    path: Path, folders: list[Path], resize: Callable[[Any], np.ndarray], channels: int
) -> Facts:
    from rich.progress import track

    listed = [_labelled(folder) for folder in folders]
    classes = {name: at for at, name in enumerate(sorted(set(listed[0].values())))}
    if len(classes) < 2:
        raise InputError(f"{folders[0]}: needs a folder of images for each of two classes or more")
    if unknown := sorted(set(listed[-1].values()) - set(classes)):
        raise InputError(f"{folders[-1] / unknown[0]}: no training image has this class")
    shape = None
    with path.open("wb") as file:
        for folder, labels in zip(folders, listed, strict=True):
            for image in track(labels, **progress_options(str(folder), shown=True)):
                pixels = resize(_read(image, channels))
                if pixels.shape != (shape := shape or pixels.shape):
                    raise InputError(
                        f"{image}: the model's image processor gives it the shape {pixels.shape}, "
                        f"and others {shape}. Resize the images to one size."
                    )
                file.write(pixels.astype("u1").tobytes())
            file.write(np.array([classes[name] for name in labels.values()], "<i8").tobytes())
    splits = [(len(labels), "u1") for labels in listed]
    return {"shape": shape, "splits": splits, "classes": len(classes), "names": list(classes)}


def _labelled(folder: Path) -> dict[Path, str]:
    images = _images_in(folder)
    if not images:
        raise InputError(f"{folder}: holds no image")
    if loose := [path for path in images if path.parent == folder]:
        raise InputError(f"{loose[0]}: has no class. Move it into its class's folder.")
    return {path: path.relative_to(folder).parts[0] for path in images}


def _read(path: Path, channels: int) -> Any:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise InputError(f'{path}: needs Pillow. Run: pip install "torch-optlab[hf]"') from None
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # which convert() would clip at 255
                upright = Image.fromarray((np.asarray(upright) >> 8).astype("u1"))
            return upright.convert("L" if channels == 1 else "RGB")
    except Exception as error:  # Each of Pillow's decoders has its own.
        raise InputError(f"{path}: is not a readable image: {first_line(error)}") from None
