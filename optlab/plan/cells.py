"""Expanding a suite into cells, and cells into trials."""

import itertools
from collections.abc import Iterator
from typing import Any

from optlab import catalog
from optlab.catalog.host import Host
from optlab.config.exclusions import is_excluded
from optlab.config.suite import Suite
from optlab.plan.eval_samples import with_eval_samples
from optlab.schema.trial import Cell, Choice, Setting, Trial


def expand(suite: Suite, host: Host) -> list[Cell]:
    """The cells in the suite's order, so that each workload's first is its baseline.

    Under a budget of epochs or seconds, `plan.budget` has yet to give them their steps.
    """
    shown = [
        axis
        for axis, values in suite.axes.items()
        if len(values) > 1 or values[0].label != catalog.default(axis).name
    ]
    if not shown and not suite.settings:
        shown = ["compile" if "optimizer" in suite.measure.technique.unused_axes else "optimizer"]
    cells = []
    for workload in suite.workloads:
        for choices, varied in _combinations(suite):
            labels = {axis: value.label for axis, value in (choices | varied).items()}
            if is_excluded(suite.exclude, labels | {"workload": workload.label}):
                continue
            words = [workload.label] if len(suite.workloads) > 1 else []
            settings = {axis: suite.settings[axis][labels[axis]] for axis in varied}
            cell = Cell(
                label=" / ".join(words + _label_parts(labels, shown, varied, suite.mode)),
                workload=workload,
                choices=choices,
                measure=suite.measure,
                train=suite.train.model_copy(update=settings) if settings else suite.train,
                varied=varied,
                device=host.device,
                versions=_versions([workload, *choices.values()], host),
            )
            cells.append(with_samples(cell, cell.train.samples) if cell.train.samples else cell)
    if not cells:
        raise suite.document.error(("exclude",), "leaves no cell to run")
    return cells if suite.train.budget in ("epochs", "seconds") else with_eval_samples(cells)


def with_samples(cell: Cell, samples: int) -> Cell:
    """The cell with the fewest steps in which it sees that many samples."""
    return cell.with_train(steps=-(-samples // cell.samples_per_step))


def trials_of(cells: list[Cell], seeds: list[int]) -> list[Trial]:
    """Ordered by seed, so that a temporary slowdown does not hit all of one cell's trials."""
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


def _combinations(suite: Suite) -> Iterator[tuple[dict[str, Choice], dict[str, Setting]]]:
    axes: dict[str, list[Any]] = dict(suite.axes)
    for axis, labels in suite.settings.items():
        axes[axis] = [Setting(label=label, first=not at) for at, label in enumerate(labels)]
    if suite.mode == "matrix":
        found = [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]
    else:
        baseline = {axis: values[0] for axis, values in axes.items()}
        found = [baseline, *(baseline | {axis: x} for axis in axes for x in axes[axis][1:])]
    for values in found:
        varied = {axis: values.pop(axis) for axis in suite.settings}
        yield values, varied


def _label_parts(
    labels: dict[str, str], shown: list[str], varied: dict[str, Setting], mode: str
) -> list[str]:
    """With three or more axes in play, a label leaves out those that have not been changed."""
    axes = [*shown, *varied]
    if len(axes) > 2:
        unchanged = {axis for axis in shown if labels[axis] == catalog.default(axis).name}
        unchanged |= {axis for axis in varied if varied[axis].first and mode == "vary"}
        axes = [axis for axis in axes if axis == axes[0] or axis not in unchanged]
    return [labels[axis] for axis in axes]


def _versions(choices: list[Choice], host: Host) -> dict[str, str]:
    needed = [need.package for choice in choices for need in choice.needs]
    return {
        name: host.packages[name]
        for name in ("torch", "torch-optlab", *needed)
        if name in host.packages
    }
