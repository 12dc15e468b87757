"""Loading what a target names: `module:attr`, `file.py:attr`, or an object that was saved."""

import hashlib
import importlib
import importlib.util
import linecache
import pickle
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

_GUARD = 'Put that call under `if __name__ == "__main__":`.'
_importing: ContextVar[bool] = ContextVar("importing", default=False)

partly_imported: list[Path] = []
"""Scripts whose import was stopped at their call of `optlab.run`."""

SAVED_SUFFIX = ".optlab-pickle"
"""Of a file that holds an object of a notebook or script. Loading it runs code."""
saved_sources: set[str] = set()
"""The cells and scripts that the loaded objects' code was written in."""


class ScriptError(Exception):
    pass


class _StopImport(BaseException):
    """Not an Exception, which the script might catch."""


def end_import() -> None:
    """Stop importing a target script at its `optlab.run` call, which would recurse."""
    if _importing.get():
        raise _StopImport


def is_saved(target: str) -> bool:
    return target.rpartition(":")[0].endswith(SAVED_SUFFIX)


def load_target(target: str) -> Any:
    if is_saved(target):
        return _load_saved_once(target)
    where, _, attribute = target.rpartition(":")
    token = _importing.set(True)
    try:
        is_file = where.endswith(".py")
        module = _load_file(Path(where)) if is_file else importlib.import_module(where)
    except _StopImport:
        raise ScriptError(f"importing {where} calls optlab.run. {_GUARD}") from None
    finally:
        _importing.reset(token)
    first = attribute.partition(".")[0]
    if is_file and Path(where).resolve() in partly_imported and not hasattr(module, first):
        raise ScriptError(
            f"{Path(where).name} calls optlab.run before it defines {first}. {_GUARD}"
        )
    return reduce(getattr, attribute.split("."), module)


def _load_file(path: Path) -> ModuleType:
    """Import a file as `python file.py` would see it: its neighbours can be imported too."""
    path = path.resolve()
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    name = path.stem
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name = f"{name}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            # Compiled from source: cached bytecode can miss an edit made within the same second.
            exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
        except _StopImport:
            partly_imported.append(path)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def load_saved(target: str) -> Any:
    """A new copy of the object, as it was when it was saved."""
    with open(target.rpartition(":")[0], "rb") as file:
        file.readline()  # what planning reads
        value, sources = pickle.load(file), pickle.load(file)
    for name, lines in sources.items():  # for tracebacks, and for compilers that read source
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        saved_sources.add(name)
    return value


_load_saved_once = cache(load_saved)

# Saved objects name the functions below, which unpickling calls.


def new_globals(names: dict[str, Any]) -> dict[str, Any]:
    """Those of a real module, since torch.compile looks a function's globals up by its name."""
    name = f"__saved_{len(sys.modules)}__"
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(names, __name__=name)
    return vars(module)


def made_class(make: Callable[..., type], *arguments: Any) -> type:
    """With a name that pickle can find, since loader processes send batches that way."""
    made = make(*arguments)
    if made.__module__ == "__main__":
        vars(sys.modules["__main__"]).setdefault(made.__name__, made)
    return made


def storage_of(data: bytearray, device: str) -> Any:
    torch = importlib.import_module("torch")  # the command's own process never comes here
    if not data:
        return torch.UntypedStorage(0, device=device)
    return torch.frombuffer(data, dtype=torch.uint8).clone().to(device).untyped_storage()


def typed_storage(storage: Any, dtype: Any) -> Any:
    torch = importlib.import_module("torch")
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
