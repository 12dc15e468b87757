"""Turning the functions, classes and Workloads in a suite into targets that a trial can load."""

import inspect
import io
import json
import os
import pickle
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np

from optlab.catalog import AXES
from optlab.config.fingerprint import UnpicklableError, fingerprint
from optlab.config.pickling import Pickler, is_instance
from optlab.config.user_code import KINDS, SavedObject, constants_in, is_installed, module_file
from optlab.errors import InputError
from optlab.files import replacing
from optlab.targets import SAVED_SUFFIX


def with_saved_objects(suite: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The suite in plain values. Its objects are saved in `folder`, which is made if needed."""

    def plain(value: Any, key: tuple[Any, ...]) -> Any:
        axis = _axis_at(key)
        if isinstance(value, list | tuple):
            return [plain(item, (*key, index)) for index, item in enumerate(value)]
        if isinstance(value, Mapping):
            if axis and _is_live(value.get("target")):
                value = {k: x.item() if isinstance(x, np.generic) else x for k, x in value.items()}
                # Options that cannot be written down, such as tensors, travel with the target.
                bound = {k: x for k, x in value.items() if k != "target" and not _is_plain(x)}
                target = _target(value["target"], bound, axis, _dotted(key), folder)
                return {k: x for k, x in value.items() if k not in bound} | {"target": target}
            return {name: plain(item, (*key, name)) for name, item in value.items()}
        if not _is_live(value):
            return value
        if axis:
            return _target(value, {}, axis, _dotted(key), folder)
        if key[0] == "exclude":
            return _name(value, str(key[-1]))
        raise InputError(
            f"{_dotted(key)}: must be a plain value, not a {type(value).__name__}. Only a "
            "workload, an optimizer, a compile backend and their options can be objects."
        )

    try:
        return plain(suite, ())
    except RecursionError:
        raise InputError("suite: holds itself, or is nested too deeply") from None


def _dotted(key: tuple[Any, ...]) -> str:
    return f"suite: {'.'.join(map(str, key))}"


def _axis_at(key: tuple[Any, ...]) -> str | None:
    """The axis, if the key is that of a value which can be the user's own code."""
    match [word for word in key if not isinstance(word, int)]:
        case ["workload"]:
            return "workload"
        case ["matrix" | "vary", axis] if axis in AXES and AXES[axis].takes_target:
            return axis
    return None


def _is_workload(value: Any) -> bool:
    return is_instance(value, "optlab.workloads.workload", "Workload")


def _is_live(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith("__main__:")
    return callable(value) or _is_workload(value) or is_instance(value, "torch.optim", "Optimizer")


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):  # JSON would turn other keys into strings
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float | os.PathLike)


def _name(value: Any, axis: str) -> str:
    while isinstance(value, partial):
        value = value.func
    named = value.model if _is_workload(value) else value
    name = getattr(named, "__name__", type(named).__name__)
    return name if name.isidentifier() else axis  # a lambda has none


def _target(value: Any, bound: dict[str, Any], axis: str, where: str, folder: Path) -> str:
    if isinstance(value, str):
        try:
            value = reduce(getattr, value.partition(":")[2].split("."), sys.modules["__main__"])
        except AttributeError:
            raise InputError(f"{where}: this notebook or script does not define {value}") from None
    if fault := _fault(value, bound, axis):
        raise InputError(f"{where}: {fault}")
    if not bound and (importable := _importable(value)):
        _warn_of_changed_constants(value.__module__)
        return importable
    name = _name(value, axis)
    try:
        path = _save(partial(value, **bound) if bound else value, name, folder)
    except OSError as error:
        raise InputError(f"{where}: cannot be saved in {folder}: {error.strerror}") from None
    except (UnpicklableError, pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(
            f"{where}: {name} cannot be sent to the trials' processes: {error}. Create that "
            "object inside the function, which runs in each trial."
        ) from None
    return f"{path}:{name}"


def _fault(value: Any, bound: dict[str, Any], axis: str) -> str | None:
    if is_instance(value, "torch.optim", "Optimizer"):
        name = type(value).__name__
        return f"each trial makes its own optimizer. Give the class, {name}, and not an instance."
    if is_instance(value, "torch.nn", "Module"):
        return "a model needs a loss and data. Give optlab.Workload(model, loss, train, val)."
    if not _is_workload(value):
        return None if callable(value) else f"must be a function, not a {type(value).__name__}"
    if axis != "workload":
        return "a Workload belongs under the key workload"
    return f"a Workload is built already, and takes no {min(bound)}" if bound else None


def _importable(value: Any) -> str | None:
    """`module:name`, for what is installed or lies in the working folder."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    if module == "__main__" or getattr(sys.modules.get(module or ""), name, None) is not value:
        return None
    file = getattr(sys.modules[value.__module__], "__file__", None)
    if not file or (path := Path(file).resolve()) != module_file(value.__module__, [Path.cwd()]):
        return None
    depth = value.__module__.count(".") + (path.stem == "__init__")
    is_near = path.parents[depth] == Path.cwd()
    return f"{module}:{name}" if is_near or is_installed(path) else None


def _warn_of_changed_constants(name: str) -> None:
    """A trial imports a module afresh, so it does not see `config.WIDTH = 8` or an old version."""
    values = vars(sys.modules[name])
    for constant, written in constants_in(Path(values["__file__"]).resolve()).items():
        if type(now := values.get(constant)) is type(written) and now != written:
            warnings.warn(
                f"{name}.{constant} is {now!r} here, but trials import {name} from its file, "
                f"where it is {written!r}. Edit the file, or make it an option.",
                stacklevel=2,
            )


def _save(value: Any, name: str, folder: Path) -> Path:
    """A line of JSON, which planning reads, and then the pickles, which only trials read."""
    walker, python = Pickler(io.BytesIO()), sys.implementation.cache_tag
    with walker.in_use():
        digest = fingerprint((python, value), walker)
        for module in filter(walker.modules.get, walker.modules):
            _warn_of_changed_constants(module)
        folders = dict.fromkeys(Path(each).resolve() for each in (".", *sys.path))
        header = SavedObject(
            name=name,
            digest=digest,
            python=python,
            files=[str(path) for path in walker.modules.values() if path],
            search_path=[str(each) for each in folders if each.is_dir() and not is_installed(each)],
            **_arguments(value),
        )
        path = folder.absolute() / f"{digest[:20]}{SAVED_SUFFIX}"
        with replacing(path) as temporary, temporary.open("wb") as file:
            file.write(json.dumps(asdict(header)).encode() + b"\n")
            (pickler := Pickler(file)).dump(value)
            pickle.dump(pickler.sources, file)
    return path


def _arguments(value: Any) -> dict[str, Any]:
    if _is_workload(value):
        return {"keywords": [], "kinds": {}}
    with suppress(TypeError, ValueError):  # native code may have no signature
        arguments = inspect.signature(value).parameters.values()
        kinds = {}
        for each in arguments:
            kind = type(each.default) if each.annotation is each.empty else each.annotation
            if (word := getattr(kind, "__name__", str(kind)).removesuffix(" | None")) in KINDS:
                kinds[each.name] = KINDS[word]
        takes_any = any(each.kind is each.VAR_KEYWORD for each in arguments)
        names = [each.name for each in arguments if each.kind is not each.VAR_POSITIONAL]
        return {"keywords": None if takes_any else names, "kinds": kinds}
    return {"keywords": None, "kinds": {}}
