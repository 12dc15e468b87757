"""Pickling the objects of a notebook or script, with the code that exists only there."""

import dis
import linecache
import marshal
import operator
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from optlab import targets
from optlab.config.user_code import is_installed, module_file

PROTOCOL = 5
_GLOBAL_GENERATORS = {
    "random": "_inst",
    "numpy.random.mtrand": "_rand",
    "torch": "default_generator",
}
"""A copy of one of these, as `from random import shuffle` would bring, would escape the seed."""
_CACHED = type(cache(id))


def is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module: one that was never imported has no instances."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _read_in_class_bodies(code: CodeType) -> Iterator[str]:
    """Globals that cloudpickle overlooks, such as a decorator in a class inside a function."""
    names = (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_NAME")
    yield from (name for name in names if not name.startswith("__"))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _read_in_class_bodies(inner)


class Pickler(cloudpickle.Pickler):
    """Unlike cloudpickle, it keeps source lines, and tensors that share memory still do."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, PROTOCOL)
        self.modules: dict[str, Path | None] = {}
        """The modules that objects came from, with the file of each that is the user's."""
        self.sources: dict[str, list[str]] = {}
        """The lines of each cell or script that has code in the pickle."""
        self._by_value: list[ModuleType] = []
        self._namespaces: dict[int, _Call] = {}
        self._generators = {
            id(getattr(sys.modules[module], name)): f"{module}:{name}"
            for module, name in _GLOBAL_GENERATORS.items()
            if module in sys.modules
        }

    @contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            yield
        finally:
            for module in self._by_value:
                cloudpickle.unregister_pickle_by_value(module)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, ModuleType):
            self.note_module(value.__name__)
        elif issubclass(kind, FunctionType | type):
            self.note_module(value.__module__)
        elif kind is CodeType:
            if not is_installed(Path(name := value.co_filename)):
                self.sources[name] = linecache.getlines(name)
            return marshal.loads, (marshal.dumps(value),)
        elif id(value) in self._generators:
            return targets.load_target, (self._generators[id(value)],)
        elif is_instance(value, "torch.storage", "TypedStorage"):
            return targets.typed_storage, (value._untyped_storage, value.dtype)
        elif is_instance(value, "torch.storage", "UntypedStorage"):
            tensor = sys.modules["torch"].empty(0, dtype=sys.modules["torch"].uint8, device="cpu")
            data = pickle.PickleBuffer(tensor.set_(value.cpu()).numpy())
            return targets.storage_of, (data, value.device.type)
        elif is_instance(value, "torch.utils.data", "DataLoader"):
            unused = {"_iterator": None, "_IterableDataset_len_called": None}
            return object.__new__, (kind,), vars(value) | unused
        elif kind is cached_property:  # it holds a lock
            return cached_property, (value.func,), {"attrname": value.attrname}
        elif kind is _CACHED and self._is_by_value(value.__module__):
            decorator = _Call(partial(lru_cache, **value.cache_parameters()))
            return operator.call, (decorator, value.__wrapped__)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return reduced
        make, arguments, *rest = reduced
        if kind is not FunctionType:
            return targets.made_class, (make, *arguments), *rest
        code, names, *others = arguments
        used = sorted(name for name in _read_in_class_bodies(code) if name in value.__globals__)
        rest[0][1]["__globals__"] |= {name: value.__globals__[name] for name in used}
        if self._is_by_value(names.get("__name__")):
            names = self._namespaces.setdefault(id(names), _Call(targets.new_globals, names))
        return make, (code, names, *others), *rest

    def _is_by_value(self, name: str | None) -> bool:
        by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        return name in by_value or name not in sys.modules

    def note_module(self, name: Any) -> None:
        """A module that a trial could not import by its name has to travel in the pickle."""
        if name in self.modules or name == "__main__":
            return
        self.modules[name] = None
        module = sys.modules.get(name)
        file = getattr(module, "__file__", None)
        if module is None or not isinstance(file, str) or not os.path.isabs(file):
            return
        if is_installed(path := Path(file).resolve()) or name.partition(".")[0] == "optlab":
            return
        if module_file(name, []) == path:
            self.modules[name] = path
        elif name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._by_value.append(module)
