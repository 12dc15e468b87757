"""The final comparison of a search, as cells of one table and as a suite that repeats it."""

from typing import Any

from pydantic_core import to_jsonable_python

from optlab.catalog import AXES, SETTING_AXES
from optlab.config.suite import Suite, written
from optlab.config.training import setting_labels
from optlab.schema.trial import Cell, Setting


def final_cells(cells: list[Cell], seconds: float | None) -> list[Cell]:
    """The finalists under one budget: that many seconds, or the steps that they all have."""
    budget = {"samples": None, "epochs": None, "seconds": seconds and float(f"{seconds:.3g}")}
    budget |= {} if seconds else {"count_compile": False}
    labels = {axis: setting_labels(axis, values) for axis, values in _settings(cells).items()}
    return [
        cell.with_train(**budget).replace(
            varied={
                axis: Setting(label=label, first=not place)
                for axis, values in labels.items()
                for place, (label, value) in enumerate(values.items())
                if value == getattr(cell.train, axis)
            }
        )
        for cell in cells
    ]


def final_suite(suite: Suite, cells: list[Cell], seeds: list[int]) -> dict[str, Any]:
    """Each finalist is an optimizer with its tuned options, which `exclude` ties to its set-up."""
    train = cells[0].train
    names = [cell.choices["optimizer"].label for cell in cells]
    names = [cell.label if names.count(x) > 1 else x for cell, x in zip(cells, names, strict=True)]
    optimizers = [written(cell.choices["optimizer"]) for cell in cells]
    matrix: dict[str, list[Any]] = {
        "optimizer": [each | {"label": name} for each, name in zip(optimizers, names, strict=True)]
    }
    labels: dict[str, list[str]] = {}
    for axis in list(AXES)[1:]:
        choices = {cell.labels[axis]: cell.choices[axis] for cell in cells}
        if list(choices) != [AXES[axis].default.name]:
            matrix[axis], labels[axis] = list(map(written, choices.values())), list(choices)
    for axis, values in _settings(cells).items():
        matrix[axis], labels[axis] = to_jsonable_python(values), list(setting_labels(axis, values))
    left_out = {"init_digest", *cells[0].varied, *(["steps"] if train.seconds else [])}
    return {
        "name": f"{suite.name}-final",
        "workload": written(cells[0].workload),
        "train": train.model_dump(mode="json", exclude=left_out, exclude_defaults=True),
        "seeds": seeds,
        "min_effect": suite.min_effect.model_dump(),
        "matrix": matrix,
        "exclude": [
            {"optimizer": {"label": name}, axis: [{"label": label} for label in others]}
            for cell, name in zip(cells, names, strict=True)
            for axis, known in labels.items()
            if (others := [label for label in known if label != cell.labels[axis]])
        ],
    }


def _settings(cells: list[Cell]) -> dict[str, list[Any]]:
    """The training settings in which the cells differ, apart from their steps."""
    values = {axis: [getattr(cell.train, axis) for cell in cells] for axis in SETTING_AXES}
    distinct = {axis: list(dict.fromkeys(each)) for axis, each in values.items() if axis != "steps"}
    return {axis: each for axis, each in distinct.items() if len(each) > 1}
