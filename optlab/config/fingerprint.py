"""A hash of everything that a pickle would hold, which is the same in another process.

A pickle's own bytes will not do. They hold file names, line numbers, random ids of classes and the
order of sets, and differ with which equal strings happen to be one object. This walks the same
reductions, and leaves out only what is named here, so an unknown difference causes a rerun.
"""

import dis
import hashlib
import re
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from pickle import PickleBuffer, PicklingError
from types import CodeType, FunctionType
from typing import Any, TypeVar

from optlab.config.pickling import PROTOCOL, Pickler, is_instance

_ATOMS = frozenset((type(None), bool, int, float, complex, str))
_TRACKING_ID = re.compile(r"[0-9a-f]{32}")
_INCIDENTAL = (
    "__firstlineno__",
    "__slotnames__",  # added when an instance is pickled
    "__doc__",  # a dataclass's may hold addresses
    "_autograd_function_id",  # from a counter for the whole process
)
"""The attributes of a class that say nothing of what it does."""

Seen = MutableMapping[int, tuple[int, Any]]
"""By id, an object's place in the walk, and the object, so that its id is not used again."""


class UnpicklableError(Exception):
    def __init__(self, names: tuple[str, ...], value: Any, cause: Exception) -> None:
        through = " > ".join(names) or "it"
        super().__init__(
            f"{through} holds a {type(value).__name__}, which cannot be pickled ({cause})"
        )


def fingerprint(root: Any, pickler: Pickler, seen: Seen | None = None, count: int = 0) -> str:
    seen = {} if seen is None else seen
    digest = hashlib.sha256()
    waiting: list[tuple[Any, tuple[str, ...]]] = [(root, ())]

    def write(text: str) -> None:
        digest.update(f"{text}\n".encode(errors="surrogatepass"))

    while waiting:
        value, names = waiting.pop()
        if (kind := type(value)) in _ATOMS:
            write(repr(value))
            continue
        if kind is not tuple and kind is not bytes:  # whether equal ones are one changes nothing
            if id(value) in seen:
                write(f"again {seen[id(value)][0]}")
                continue
            seen[id(value)] = (count := count + 1), value
        if kind in (bytes, bytearray, PickleBuffer):
            data = PickleBuffer(value).raw()
            write(f"{kind.__name__} {len(data)}")
            digest.update(data)
        elif kind in (tuple, list) and _ATOMS.issuperset(map(type, value)):
            write(repr(value))
        elif kind is dict:
            write(f"dict {len(value)}")
            for key, item in reversed(value.items()):
                named = type(key) is str and not key.startswith("__") and len(names) < 8
                waiting += [(item, (*names, key) if named else names), (key, names)]
        else:
            try:
                parts = _parts(value, pickler, seen, count)
            except UnpicklableError:
                raise
            except Exception as error:
                raise UnpicklableError(names, value, error) from None
            write(f"{kind.__name__} {len(parts)}")
            waiting += [(part, names) for part in reversed(parts)]
    return digest.hexdigest()


def _parts(value: Any, pickler: Pickler, seen: Seen, count: int) -> Any:
    kind = type(value)
    if kind in (tuple, list):
        return value
    if kind in (set, frozenset):
        if _ATOMS.issuperset(map(type, value)):
            return [sorted(value, key=repr)]
        return sorted(value, key=lambda item: fingerprint(item, pickler, ChainMap({}, seen), count))
    if kind is CodeType:
        return _code(value)
    reduced = pickler.reducer_override(value)
    if reduced is NotImplemented:
        if issubclass(kind, FunctionType | type):
            return value.__module__, value.__qualname__
        reducer = pickler.dispatch_table.get(kind)
        reduced = reducer(value) if reducer else value.__reduce_ex__(PROTOCOL)
    if isinstance(reduced, str):
        module = getattr(value, "__module__", None)
        if module == "__main__":
            raise PicklingError("it goes by a name that only this process has")
        pickler.note_module(module)
        return module, reduced
    padded: list[Any] = [*reduced, None, None, None]
    make, arguments, state, items, pairs = padded[:5]
    if kind is FunctionType:
        # Which submodules are imported so far is no part of it, nor is the script's path.
        arguments = value.__code__
        state = state[0], {k: x for k, x in state[1].items() if k != "_cloudpickle_submodules"}
    elif issubclass(kind, type | TypeVar):
        arguments = [x for x in arguments if not (type(x) is str and _TRACKING_ID.fullmatch(x))]
        state = state and _class_attributes(state[0])
    elif is_instance(value, "torch.nn", "Module") and type(state) is dict:
        state = _with_hooks_renumbered(state)
    elif is_instance(value, "torch.utils.hooks", "RemovableHandle"):
        state = state[0]
    elif is_instance(value, "transformers.generation.configuration_utils", "GenerationConfig"):
        state = state | {"_original_object_hash": None}  # Python's hash of a string
    elif issubclass(kind, set | frozenset):
        with suppress(TypeError, IndexError):
            arguments = set(arguments[0]), *arguments[1:]
    return make, arguments, state, list(items or ()), list(pairs or ())


def _class_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Merely reading a class's annotations gives it an empty mapping of them."""
    return {
        name: value
        for name, value in attributes.items()
        if name not in _INCIDENTAL and (name != "__annotations__" or value)
    }


def _with_hooks_renumbered(state: dict[str, Any]) -> dict[str, Any]:
    """torch numbers hooks from one counter for the whole process."""
    tables = {k: x for k, x in state.items() if re.match("_.*_hooks", k) and isinstance(x, dict)}
    numbers = list(dict.fromkeys(number for table in tables.values() for number in table))
    return state | {
        name: [(numbers.index(number), hook) for number, hook in table.items()]
        for name, table in tables.items()
    }


def _code(code: CodeType) -> tuple[Any, ...]:
    return (
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags),
        (code.co_name, code.co_varnames, code.co_freevars, code.co_cellvars),
        code.co_exceptiontable,
        *_instructions(code),
    )


def _instructions(code: CodeType) -> Iterator[tuple[Any, ...]]:
    """From Python 3.13, the body of a class stores its line number."""
    steps = list(dis.get_instructions(code))
    for step, following in zip(steps, [*steps[1:], steps[-1]], strict=True):
        if following.argval == "__firstlineno__":
            continue
        if step.opcode in dis.hasconst:  # a set among them has no fixed order as text
            yield step.opname, code.co_consts[step.arg or 0]
        else:
            yield step.opname, step.arg, step.argrepr
