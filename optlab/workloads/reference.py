"""Building a reference workload outside a suite."""

from pathlib import Path
from typing import Any

from optlab import catalog
from optlab.targets import load_target
from optlab.workloads.workload import Workload


def build(name: str, **options: Any) -> Workload:
    """The workload that `{name: ..., **options}` means in a suite. Seed torch first."""
    entry = catalog.find("workload", name)
    options = entry.checked(options)
    if entry.locate:
        options, _ = load_target(entry.locate)(options, Path.cwd())
    return load_target(entry.target)(**options)
