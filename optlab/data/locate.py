"""Finding and checking a workload's inputs while its suite loads.

Each function takes the options and the suite's folder. It returns the options with absolute
paths, and a digest for each that names an input.
"""

import importlib.util
import json
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optlab.catalog.option import Options
from optlab.data import corpus, documents, hub, token_files
from optlab.data import images as image_sets
from optlab.data.cache import prepared
from optlab.data.source import IMAGE_NAMES, TEXT_NAMES, Source, find
from optlab.data.tokenizers import BUILT_IN
from optlab.errors import InputError, suggest
from optlab.files import path_from, read_text

Located = tuple[dict[str, Any], dict[str, str]]


def text(options: Options, folder: Path) -> Located:
    """Locate the inputs of gpt and llama."""
    located, digests, sources = _find_data(options, folder, TEXT_NAMES)
    _find_tokenizer(located, digests, folder)
    if (tokens := _check_text(located, sources)) is not None:
        tokens.require(located["context"] + 1)
        tokens.padded_vocab(located.get("vocab"))
    return located, digests


def images(options: Options, folder: Path) -> Located:
    """Locate the inputs of mlp, vit and resnet."""
    located, digests, sources = _find_data(options, folder, IMAGE_NAMES)
    if _readable(sources):
        found = image_sets.load(located["data"], located.get("val_data"))
        found.model_shape(
            located.get("channels"), located.get("resolution"), located.get("patch", 1)
        )
        found.padded_classes(located.get("classes"))
    return located, digests


def hf(options: Options, folder: Path) -> Located:
    located, digests, sources = _find_data(options, folder, TEXT_NAMES)
    _find_tokenizer(located, digests, folder)
    tokens = _check_text(located, sources)
    if not _installed("transformers"):
        return located, digests
    model = hub.model(located["model"], located.get("revision"), folder=folder, refresh=True)
    if "tokenizer" not in located and sources[0].format not in token_files.FORMATS:
        hub.with_tokenizer(model)
    if tokens is not None:
        seq2seq = config_of(model).get("is_encoder_decoder")
        tokens.require(2 * located["context"] if seq2seq else located["context"] + 1)
    located["model"] = model.name
    digests["model"] = model.model_digest(located["pretrained"])
    if model.commit:
        # Every trial then loads this commit, even if the hub's branch moves during the run.
        located["revision"] = model.commit
    return located, digests


def _find_data(
    options: Options, folder: Path, names: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, str], list[Source]]:
    given = [key for key in ("data", "val_data") if key in options]
    sources = {key: find(options[key], names, folder) for key in given}
    located = {**options, **{key: source.name for key, source in sources.items()}}
    return located, {key: source.digest for key, source in sources.items()}, list(sources.values())


def _find_tokenizer(located: dict[str, Any], digests: dict[str, str], folder: Path) -> None:
    name = located.get("tokenizer")
    if name is None or name in BUILT_IN:
        return
    word = name.lower()
    if word.startswith(BUILT_IN) and word.isalpha() and not path_from(folder, name).exists():
        if word not in BUILT_IN:
            raise InputError(f"unknown tokenizer '{name}'. {suggest(name, BUILT_IN)}")
        located["tokenizer"] = word
        return
    if _installed("transformers"):
        found = hub.tokenizer(name, folder=folder, refresh=True)
        located["tokenizer"], digests["tokenizer"] = found.name, found.digest


def _check_text(located: Options, sources: list[Source]) -> corpus.Corpus | None:
    """Load the corpus, or only validate its files if tokenizing would import torch."""
    if not _readable(sources):
        return None
    given, _ = corpus.split_options(located)
    if located.get("tokenizer") in BUILT_IN:
        return corpus.load(**given)
    fields = documents.Fields(
        located.get("field", "text"), located["prompt_field"], located["completion_field"]
    )
    kind = corpus.kind_of(sources, fields)
    if kind == "token ids":
        return corpus.load(**given)
    keys = (fields.prompt, fields.completion) if kind == "pairs" else (fields.text,)
    for source in sources:
        _read_through(source, keys)
    return None


def _read_through(source: Source, keys: tuple[str, ...]) -> None:
    def read(_: Path) -> dict[str, Any]:
        is_text = source.format == "text"
        if not deque(documents.pieces(source) if is_text else documents.records(source, keys), 1):
            raise InputError(f"{source.name}: is empty")
        return {}

    prepared(["well-formed", source.digest, keys], read)


def config_of(model: hub.Snapshot) -> dict[str, Any]:
    path = model.folder / "config.json"
    try:
        config = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: is not JSON ({error.msg})") from None
    if not isinstance(config, dict):
        raise InputError(f"{path}: must hold a JSON object")
    return config


def _readable(sources: list[Source]) -> bool:
    return all(source.format != "hdf5" for source in sources) or _installed("h5py")


def _installed(module: str) -> bool:
    """A missing optional package is no error here: the catalog marks the cell unavailable."""
    return importlib.util.find_spec(module) is not None
