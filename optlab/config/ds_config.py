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
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}
DTYPES |= {"float": "float32"}
"""DeepSpeed's other names for torch's dtypes."""
OLD_OFFLOADS = {"offload_optimizer": "cpu_offload", "offload_param": "cpu_offload_param"}
_STAGE3_KEYS = ("prefetch_bucket_size", "param_persistence_threshold")
"""The keys for which we have a default, and which DeepSpeed also takes without `stage3_`."""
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
    if isinstance(zero := config.get("zero_optimization"), bool):
        config["zero_optimization"] = {"stage": int(zero)}
    for key in _SECTIONS:
        if not isinstance(config.get(key, {}), dict):
            raise InputError(f"{document.place((key,))}: {key} must be a JSON object")
    if "compression_training" in config:
        cause = "DeepSpeed no longer has compression_training. Remove it, and use layers: qat-int8."
        raise InputError(f"{document.place(('compression_training',))}: {cause}")
    _respell(config)
    document.value = config
    return document


def dtype_of(written: Any) -> str:
    """torch's name for a dtype, such as bfloat16."""
    name = str(written).strip().lower().removeprefix("torch.")
    return DTYPES.get(name, name)


def _respell(config: dict[str, Any]) -> None:
    """Give one spelling to each setting that DeepSpeed accepts under several."""
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    if "dtype" in (autocast := config.get("torch_autocast", {})):
        autocast["dtype"] = dtype_of(autocast["dtype"])
    zero = config.get("zero_optimization", {})
    for key, old in OLD_OFFLOADS.items():
        if zero.pop(old, False):
            zero.setdefault(key, {"device": "cpu"})
    for key in _STAGE3_KEYS:
        if key in zero:
            zero.setdefault(f"stage3_{key}", zero.pop(key))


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
