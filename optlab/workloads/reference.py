"""Building a reference workload outside a suite."""

from pathlib import Path
from typing import Any

from optlab import catalog
from optlab.errors import InputError, suggest
from optlab.targets import load_target
from optlab.workloads.workload import Workload


def build(name: str, **options: Any) -> Workload:
    """The workload that `{name: ..., **options}` means in a suite. Seed torch first."""
    entry = catalog.find("workload", name)
    for key, value in options.items():
        if key not in entry.options:
            raise InputError(f"{name} has no option '{key}'. {suggest(key, entry.options)}")
        try:
            options[key] = entry.options[key].read(value)
        except ValueError as error:
            raise InputError(f"{name}: {key}: {error}") from None
    options = entry.with_defaults(options)
    if problem := entry.validate(options):
        raise InputError(f"{name}: {problem}")
    if entry.locate:
        options, _ = load_target(entry.locate)(options, Path.cwd())
    return load_target(entry.target)(**options)
