"""Tools for testing your own optimizers, and a pytest plug-in that benchmarks your suites.

Names load on first use, so importing this package needs neither torch nor pytest.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optlab.testing.capabilities import Capabilities
    from optlab.testing.conformance import check_optimizer, checks_for, run_check
    from optlab.testing.plugin import benchmarks
    from optlab.testing.problem import ConformanceError, state_bytes

__all__ = [
    "Capabilities",
    "ConformanceError",
    "benchmarks",
    "check_optimizer",
    "checks_for",
    "run_check",
    "state_bytes",
]

pytest_plugins = ["optlab.testing.plugin"]

_HOMES = {
    "Capabilities": "capabilities",
    "ConformanceError": "problem",
    "benchmarks": "plugin",
    "check_optimizer": "conformance",
    "checks_for": "conformance",
    "run_check": "conformance",
    "state_bytes": "problem",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *globals()})
