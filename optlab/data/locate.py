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
from optlab.data import chats, corpus, documents, hub, prepare, task, token_files
from optlab.data import images as image_sets
from optlab.data.cache import cached_digest, prepared
from optlab.data.source import IMAGE_NAMES, TEXT_NAMES, Source, find
from optlab.data.tables import LARGE_BYTES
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
    inputs = task.inputs_of(options, folder)
    located, digests = dict(inputs.options), dict(inputs.digests)
    _find_tokenizer(located, digests, folder)
    _find_template(located, digests, folder)
    tokens = None
    if inputs.is_corpus:
        tokens = _check_text(located, inputs.sources, pairs=inputs.form == "pairs")
    if not _installed("transformers"):
        return located, digests
    model = hub.model(located["model"], located.get("revision"), folder=folder, refresh=True)
    config = config_of(model) | located.get("config", {})
    seq2seq = _check_task(model.name, config, inputs) == "seq2seq"
    tokenizes = inputs.form != "images" and inputs.sources[0].format not in token_files.FORMATS
    if "tokenizer" not in located and tokenizes:
        hub.with_tokenizer(model)
    if tokens is not None:
        tokens.require(2 * located["context"] if seq2seq else located["context"] + 1)
    located["model"] = model.name
    digests["model"] = model.model_digest(located["pretrained"])
    if model.commit:
        # Every trial then loads this commit, even if the hub's branch moves during the run.
        located["revision"] = model.commit
    reader = model if inputs.form == "images" else prepare.tokenizer_of(located, model)
    if not isinstance(reader, str) and (not inputs.is_corpus or reader.has_rare_vocabulary):
        digests["processing"] = reader.files_digest
    _find_quantization(located, model.name, config)
    is_large = any(p.stat().st_size >= LARGE_BYTES for s in inputs.sources for p in s.paths)
    if tokenizes and tokens is None and (is_large or not inputs.is_corpus):
        prepare.prepare_once(located, digests)
    return located, digests


def _check_task(name: str, config: Options, inputs: task.Inputs) -> str:
    own = "seq2seq" if config.get("is_encoder_decoder") else "causal"
    chosen = inputs.options.get("task", own)
    if chosen == "seq2seq" and not inputs.is_corpus:
        raise InputError(
            f"{name}: is a sequence-to-sequence model, which takes no chat template, packing, "
            "pad_multiple or loss_on. Read plain pairs, with prompt_field and completion_field."
        )
    return str(chosen)


def _find_template(located: dict[str, Any], digests: dict[str, str], folder: Path) -> None:
    name = located.get("template")
    if name is None or name in chats.TEMPLATES:
        return
    if not (path := path_from(folder, name)).is_file():
        raise InputError(f"template must be tokenizer, chatml or a Jinja file, and {path} is none")
    located["template"], digests["template"] = str(path), cached_digest(path)


def _find_quantization(located: dict[str, Any], name: str, config: Options) -> None:
    """Set `quantized` from the checkpoint, so that the rules for quantized layers apply to it."""
    settings, kind = config.get("quantization_config"), None
    if isinstance(settings, dict) and settings:
        bits = [bits for bits in (4, 8) if settings.get(f"load_in_{bits}bit")]
        if bits:
            kind = f"{bits[0]}bit"
        elif located["pretrained"]:
            raise InputError(
                f"{name}: is quantized with {settings.get('quant_method')}, and only checkpoints "
                "of bitsandbytes can be trained. Use the original model, with layers: nf4."
            )
    if located.get("quantized", kind) != kind:
        raise InputError(f"quantized comes from the checkpoint. To quantize {name}, use layers.")
    if kind:
        located["quantized"] = kind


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


def _check_text(
    located: Options, sources: list[Source], pairs: bool | None = None
) -> corpus.Corpus | None:
    """Load the corpus, or only validate its files if tokenizing would import torch."""
    if not _readable(sources):
        return None
    given, _ = corpus.split_options(located)
    given.update(zip(("data", "val_data"), sources, strict=False), pairs=pairs)
    if located.get("tokenizer") in BUILT_IN:
        return corpus.load(**given)
    fields = documents.Fields(
        located.get("field", "text"), located["prompt_field"], located["completion_field"]
    )
    kind = corpus.kind_of(sources, fields)
    if kind == "token ids":
        return corpus.load(**given)
    keys = (
        (fields.prompt, fields.completion)
        if kind == "pairs" and pairs is not False
        else (fields.text,)
    )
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
