"""The techniques of each axis, as plain data. Needs the standard library alone."""

from collections.abc import Iterable, Mapping
from functools import cache

from optlab.catalog import compilers, measures, plugins, precision, workloads
from optlab.catalog.axes import AXES, SETTING_AXES
from optlab.catalog.option import canonical
from optlab.catalog.technique import OptimizerTechnique, Technique
from optlab.errors import InputError, suggest

KINDS = (*AXES, "workload", "measure")


def _built_in() -> Iterable[Technique]:
    on_axes = (entry for axis in AXES.values() for entry in axis.entries)
    return (*on_axes, *workloads.ENTRIES, *measures.ENTRIES)


@cache
def techniques(axis: str) -> Mapping[str, Technique]:
    """An axis's techniques by name, the default first. A plug-in cannot replace one of ours."""
    found: dict[str, Technique] = {}
    for entry in (*_built_in(), *plugins.installed()):
        if entry.axis == axis:
            found.setdefault(entry.name, entry)
    return found


def default(axis: str) -> Technique:
    return next(iter(techniques(axis).values()))


def find(axis: str, name: str) -> Technique:
    """The technique that a name means, whatever its case and separators."""
    wanted = canonical(name)
    for entry in techniques(axis).values():
        if wanted in map(canonical, (entry.name, *entry.aliases)):
            return entry
    if axis == "precision" and wanted in precision.AMBIGUOUS:
        prefix = precision.AMBIGUOUS[wanted]
        meanings = [known for known in techniques(axis) if known.startswith(prefix)]
        raise InputError(f"'{name}' is ambiguous. Write one of: {', '.join(meanings)}.")
    raise InputError(f"unknown {axis} '{name}'. {suggest(name, techniques(axis))}")


def custom(axis: str, name: str, target: str | None) -> Technique:
    """The entry for a user's own code, or for a dynamo backend that the catalog does not list."""
    if axis == "compile":
        return compilers.backend(name)
    if axis == "optimizer" and target:
        return plugins.user_optimizer(name, target)
    if axis == "workload" and target:
        summary = "Your own workload"
        return Technique(axis=axis, name=name, summary=summary, target=target, open_options=True)
    raise InputError(f"unknown {axis} '{name}'. {suggest(name, techniques(axis))}")


__all__ = [
    "AXES",
    "KINDS",
    "SETTING_AXES",
    "OptimizerTechnique",
    "Technique",
    "default",
    "find",
    "techniques",
]
