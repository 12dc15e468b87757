"""A cell's settings in words, and how they differ from another's."""

from collections.abc import Container, Iterator
from typing import Any

from optlab.analysis.units import listing
from optlab.catalog import SETTING_AXES
from optlab.schema.settings import NOT_DECIDING, Train
from optlab.schema.trial import Cell


def budget_of(train: Train, varied: Container[str]) -> str | None:
    """How long each trial trains; None where `steps` is among the varied settings."""
    unit, amount = train.budget, getattr(train, train.budget)
    if unit in varied:
        return None
    return f"{amount:,}".removesuffix(".0") + " " + (unit[:-1] if amount == 1 else unit)


def settings_of(cell: Cell) -> dict[str, str]:
    """A cell's settings by dotted name. Data and user code appear as their hashes."""
    train = cell.train.model_dump(exclude=set(NOT_DECIDING), exclude_none=True)
    found = dict(_flat("train", train))
    for choice in (cell.workload, cell.measure, *cell.choices.values()):
        hashes = {key: f"hash {digest[-8:]}" for key, digest in choice.digests.items()}
        found |= _flat(choice.axis, choice.options | hashes)
    return found


def _flat(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flat(f"{name}.{key}", inner)
    else:
        yield name, str(value)


def hidden_results_note(shown: Cell, hidden: list[Cell]) -> str:
    """Says that a later run has replaced results, and how those differed."""
    now = settings_of(shown) | shown.versions
    differences: dict[str, dict[str, None]] = {}
    for cell in hidden:
        then = settings_of(cell) | cell.versions
        for key in now | then:
            if now.get(key) != then.get(key):
                differences.setdefault(key, {})[then.get(key, "unset")] = None
    changes = [
        f"{key}={' or '.join(sorted(values))} (now {now.get(key, 'unset')})"
        for key, values in differences.items()
    ]
    note = f"A later run hides earlier results with {listing(changes) or 'other settings'}."
    axes = [axis for axis in SETTING_AXES if f"train.{axis}" in differences]
    if axes and shown.train.budget == "steps":
        return f"{note} To see them side by side, list the values in matrix.{axes[0]}."
    return f"{note} They are still stored, and running that suite again shows them."
