"""Finding the tensors that objects keep alive, such as a teacher model that a loss calls."""

import gc
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

_NOT_ENTERED = ("optlab.worker", "deepspeed", "torch.distributed", "torch._dynamo", "logging")
"""Hooks lead to these. What they hold is counted elsewhere, or is not the workload's."""


def reachable_tensors(roots: Iterable[Any], skip: Iterable[Any], package: str) -> Iterator[Tensor]:
    """Tensors and their gradients in the roots' attributes, containers, closures and globals.

    The objects in `skip` are not entered. Globals and class attributes are followed in `package`
    and in code that is not installed, but not in libraries.
    """
    seen = {id(each): each for each in skip}  # which keeps them alive, so that no id is reused
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        kind = type(value)  # isinstance would ask the value, and a lazy proxy may then load
        if issubclass(kind, Tensor):
            yield value
            if value.is_leaf and value.grad is not None:
                yield value.grad
        elif kind is FunctionType:
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
            if not _is_library(value.__module__, package):
                waiting += map(value.__globals__.get, _names(value.__code__))
        elif issubclass(kind, ModuleType | type):
            name = value.__name__ if issubclass(kind, ModuleType) else value.__module__
            if not _is_library(name, package):
                waiting += [item for key, item in vars(value).items() if key != "__builtins__"]
                waiting += getattr(value, "__bases__", ())
        elif kind is not FrameType and not str(kind.__module__).startswith(_NOT_ENTERED):
            waiting += filter(gc.is_tracked, gc.get_referents(value))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


@cache
def _is_library(module: str | None, package: str) -> bool:
    top = str(module).partition(".")[0]
    if top == "optlab" or top in sys.stdlib_module_names:
        return True
    path = getattr(sys.modules.get(top), "__file__", None) or ""
    return top != package and ("site-packages" in path or "dist-packages" in path)
