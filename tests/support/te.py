"""Running optlab's side of Transformer Engine against the stand-in."""

import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import pytest


def _forget():
    ours = ("transformer_engine", "optlab.nn.fp8_te")
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(ours)}


@contextmanager
def stand_in():
    """Puts the stand-in in the library's place, on what looks like an H100, and gives its state."""
    real = _forget()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(Path(__file__).parent / "stand_ins")
            patch.setattr(import_module("optlab.nn.fp8_te"), "_has_cuda", lambda: True)
            yield import_module("transformer_engine.pytorch").state
    finally:
        _forget()
        sys.modules.update(real)
