"""A user's DeepSpeed file, and the options that it implies."""

import re
from pathlib import Path
from typing import Any

from optlab.catalog import find
from optlab.catalog.option import Options
from optlab.catalog.parallel import DEFAULT_STAGE, OFFLOADS, ZERO_OPTIONS, zero_fault
from optlab.config.document import Document, Key, read_document, read_loose
from optlab.errors import InputError

_SECTIONS = ("zero_optimization", "bf16", "bfloat16", "fp16", "torch_autocast", "scheduler")
_TEXT_KEYS = re.compile(r"(^|_)(name|path|dir|file|prefix|project|group|team|workspace)$")


def read_ds_config(path: Path) -> dict[str, Any]:
    """The file's settings. Those that are "auto" are left out, for the suite to decide."""
    return dict(_read(path).value)


def _read(path: Path) -> Document:
    document = read_document(path)
    if not isinstance(document.value, dict):
        raise document.error((), "must hold a JSON object")
    # DeepSpeed would take "false" for true, and fail on "0.1" once training has begun.
    given = _without_auto(document.value)
    config = read_loose(document, (), given, trust_quotes=False, text_keys=_TEXT_KEYS)
    for key in _SECTIONS:
        if not isinstance(config.get(key, {}), dict):
            raise InputError(f"{document.place((key,))}: {key} must be a JSON object")
    if "compression_training" in config:
        cause = "DeepSpeed no longer has compression_training. Remove it, and use layers: qat-int8."
        raise InputError(f"{document.place(('compression_training',))}: {cause}")
    document.value = config
    return document


def locate(options: Options, folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Add the options that `ds_config` sets, so that the planner and the labels see them."""
    options = dict(options)
    if path := options.get("ds_config"):
        for name, value in _implied(Path(path)).items():
            if options.setdefault(name, value) != value:
                raise InputError(
                    f"{name} is {options[name]} here, but {value} in {path}. Set it in one place."
                )
    options = {"stage": DEFAULT_STAGE, "offload": "none"} | options
    if fault := zero_fault(options):
        raise InputError(fault)
    return options, {}


def _implied(path: Path) -> dict[str, Any]:
    document = _read(path)
    config = document.value
    zero = config.get("zero_optimization", {})
    found = {key: zero[key] for key in ("stage", *ZERO_OPTIONS) if key in zero}
    if config.get("scheduler"):
        found["scheduler"] = config["scheduler"]
    if given := [key for key in OFFLOADS["both"] if key in zero]:
        offloaded = tuple(key for key in given if _offloads(document, key, zero[key]))
        found["offload"] = next(name for name, keys in OFFLOADS.items() if keys == offloaded)
    known = find("parallel", "deepspeed").options
    for name, value in found.items():
        try:
            found[name] = known[name].read(value)
        except ValueError as error:
            raise document.error(("zero_optimization", name), str(error)) from None
    return {name: value for name, value in found.items() if value is not None}


def _offloads(document: Document, name: str, section: Any) -> bool:
    device = (section.get("device") if isinstance(section, dict) else section) or "none"
    if str(device).lower() not in ("none", "cpu"):
        key: Key = ("zero_optimization", name, "device")
        raise InputError(f"{document.place(key)}: {'.'.join(map(str, key))} must be cpu or none")
    return str(device).lower() == "cpu"


def _without_auto(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_auto(item) for key, item in value.items() if not is_auto(item)}


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"
