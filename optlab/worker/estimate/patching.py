"""Replacing an attribute or environment variables for the length of a block."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    getattr(owner, name)  # fails if a library has renamed it, where setting would do nothing
    with ExitStack() as stack:
        if name in vars(owner):
            stack.callback(setattr, owner, name, vars(owner)[name])
        else:  # inherited
            stack.callback(delattr, owner, name)
        setattr(owner, name, value)
        yield


@contextmanager
def patched_environment(**values: str) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
