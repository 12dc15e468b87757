"""A user's DeepSpeed file, and the options that it implies."""

import json
from pathlib import Path
from typing import Any

from optlab.catalog import find
from optlab.catalog.option import Options
from optlab.catalog.parallel import DEFAULT_STAGE, OFFLOADS, ZERO_OPTIONS, zero_fault
from optlab.errors import InputError
from optlab.files import read_text

_SECTIONS = ("zero_optimization", "bf16", "bfloat16", "fp16", "torch_autocast", "scheduler")


def read_ds_config(path: Path) -> dict[str, Any]:
    """The file's settings. Those that are "auto" are left out, for the suite to decide."""
    try:
        config = json.loads(read_text(path), object_hook=_without_auto)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: is not JSON: {error.msg}") from None
    if not isinstance(config, dict):
        raise InputError(f"{path}: must hold a JSON object")
    for key in _SECTIONS:
        if not isinstance(config.get(key, {}), dict):
            raise InputError(f"{path}: {key} must be a JSON object")
    if "compression_training" in config:
        raise InputError(
            f"{path}: DeepSpeed no longer has compression_training. "
            "Remove it, and use layers: qat-int8."
        )
    return config


def locate(options: Options, folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The options with those that `ds_config` sets, so that the planner and labels see them."""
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
    config = read_ds_config(path)
    zero = config.get("zero_optimization", {})
    found = {key: zero[key] for key in ("stage", *ZERO_OPTIONS) if key in zero}
    if config.get("scheduler"):
        found["scheduler"] = config["scheduler"]
    if given := [key for key in OFFLOADS["both"] if key in zero]:
        offloaded = tuple(key for key in given if _offloads(path, key, zero[key]))
        found["offload"] = next(name for name, keys in OFFLOADS.items() if keys == offloaded)
    known = find("parallel", "deepspeed").options
    for name, value in found.items():
        try:
            found[name] = known[name].read(value)
        except ValueError as error:
            raise InputError(f"{path}: zero_optimization.{name}: {error}") from None
    return {name: value for name, value in found.items() if value is not None}


def _offloads(path: Path, key: str, section: Any) -> bool:
    device = section.get("device", "none") if isinstance(section, dict) else section or "none"
    if device not in ("none", "cpu"):
        raise InputError(f"{path}: zero_optimization.{key}.device must be cpu or none")
    return bool(device == "cpu")


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value != "auto"}
