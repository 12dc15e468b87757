"""Loading the code that a `module:attr` or `file.py:attr` target names."""

import hashlib
import importlib
import importlib.util
import sys
from contextvars import ContextVar
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

_GUARD = 'Put that call under `if __name__ == "__main__":`.'
_importing: ContextVar[bool] = ContextVar("importing", default=False)

partly_imported: list[Path] = []
"""Scripts whose import was stopped at their call of `optlab.run`."""


class ScriptError(Exception):
    pass


class _StopImport(BaseException):
    """Not an Exception, which the script might catch."""


def end_import() -> None:
    """Stop importing a target script at its `optlab.run` call, which would recurse."""
    if _importing.get():
        raise _StopImport


def load_target(target: str) -> Any:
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
