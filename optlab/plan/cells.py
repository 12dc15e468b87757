"""From a suite to its cells, and from cells to trials."""

import itertools
from collections.abc import Iterator

from optlab import catalog
from optlab.catalog.host import Host
from optlab.config.exclusions import is_excluded
from optlab.config.suite import Suite
from optlab.schema.trial import Cell, Choice, Trial


def expand(suite: Suite, host: Host) -> list[Cell]:
    """The cells in the suite's order, so that each workload's first is its baseline."""
    shown = [
        axis
        for axis, values in suite.axes.items()
        if len(values) > 1 or values[0].label != catalog.default(axis).name
    ] or ["compile" if "optimizer" in suite.measure.technique.unused_axes else "optimizer"]
    cells = []
    for workload in suite.workloads:
        for choices in _combinations(suite):
            if is_excluded(suite.exclude, choices | {"workload": workload}):
                continue
            labels = [workload.label] if len(suite.workloads) > 1 else []
            cells.append(
                Cell(
                    label=" / ".join(labels + _telling_labels(choices, shown)),
                    workload=workload,
                    choices=choices,
                    measure=suite.measure,
                    train=suite.train,
                    device=host.device,
                    versions=_versions([workload, *choices.values()], host),
                )
            )
    if not cells:
        raise suite.document.error(("exclude",), "leaves no cell to run")
    return cells


def trials_of(cells: list[Cell], seeds: list[int]) -> list[Trial]:
    """Seed by seed, so that a machine's slow spell does not fall on one cell's repeats."""
    return [Trial(cell=cell, seed=seed) for seed in seeds for cell in cells]


def controls_of(runnable: list[Cell], seeds: list[int]) -> list[Trial]:
    """Repeats of each baseline. Timing it against itself shows how noisy the machine was."""
    groups: dict[str, list[Cell]] = {}
    for cell in runnable:
        groups.setdefault(cell.group, []).append(cell)
    baselines = [cells[0] for cells in groups.values() if len(cells) > 1 and len(seeds) > 1]
    return [
        Trial(cell=cell, seed=seed, purpose="control") for cell in baselines for seed in seeds[:2]
    ]


def _combinations(suite: Suite) -> Iterator[dict[str, Choice]]:
    if suite.mode == "matrix":
        for values in itertools.product(*suite.axes.values()):
            yield dict(zip(suite.axes, values, strict=True))
        return
    baseline = {axis: values[0] for axis, values in suite.axes.items()}
    yield baseline
    for axis, (_, *others) in suite.axes.items():
        for choice in others:
            yield baseline | {axis: choice}


def _telling_labels(choices: dict[str, Choice], shown: list[str]) -> list[str]:
    """With three or more axes in play, a label leaves out the axes that are at their defaults."""
    if len(shown) > 2:
        shown = [
            axis
            for axis in shown
            if axis == shown[0] or choices[axis].label != catalog.default(axis).name
        ]
    return [choices[axis].label for axis in shown]


def _versions(choices: list[Choice], host: Host) -> dict[str, str]:
    needed = [need.package for choice in choices for need in choice.needs]
    return {
        name: host.packages[name]
        for name in ("torch", "torch-optlab", *needed)
        if name in host.packages
    }
