"""An optimizer and precision benchmark suite for PyTorch.

Names load on first use, so that the command line starts without torch and `optlab.optim` loads
without the harness.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optlab import nn, optim, testing
    from optlab.analysis import curves, load
    from optlab.api import estimate, run, search
    from optlab.errors import InputError
    from optlab.injection import inject
    from optlab.workloads.workload import Workload

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "Workload",
    "curves",
    "estimate",
    "inject",
    "load",
    "nn",
    "optim",
    "run",
    "search",
    "testing",
]

_HOMES = {
    "InputError": "optlab.errors",
    "Workload": "optlab.workloads.workload",
    "curves": "optlab.analysis",
    "estimate": "optlab.api",
    "inject": "optlab.injection",
    "load": "optlab.analysis",
    "run": "optlab.api",
    "search": "optlab.api",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in __all__:
        return import_module(f"optlab.{name}")
    raise AttributeError(f"module 'optlab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *globals()})
