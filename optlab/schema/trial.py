"""Choices, cells and trials, and the hashes that identify them."""

import hashlib
import json
from functools import cached_property
from typing import Any, Literal

from optlab import catalog
from optlab.catalog import Technique
from optlab.catalog.host import Need
from optlab.catalog.traits import Trait
from optlab.schema.settings import Record, Train


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


class Choice(Record):
    """A technique or workload with its options, defaults filled in."""

    axis: str
    name: str
    label: str
    """Unique among the axis's values in a suite."""
    options: dict[str, Any] = {}  # noqa: RUF012
    target: str | None = None
    """The user's own code, as `module:attr` or `file.py:attr`."""
    search_path: tuple[str, ...] = ()
    """Folders in which a `module:attr` target is looked for first."""
    digests: dict[str, str] = {}  # noqa: RUF012
    """Hashes of the contents that options and `target` name, which stand for them in ids."""
    twin: int = 0
    """How many equal choices come before this one on its axis. Twins run apart."""

    @property
    def technique(self) -> Technique:
        known = None if self.target else catalog.techniques(self.axis).get(self.name)
        return known or catalog.custom(self.axis, self.name, self.target)

    @cached_property
    def traits(self) -> frozenset[Trait]:
        return self.technique.traits_with(self.options)

    @cached_property
    def needs(self) -> tuple[Need, ...]:
        return self.technique.needs_with(self.options)

    @cached_property
    def id(self) -> str:
        return digest([self.name, self.options | self.digests, self.twin])

    def with_options(self, **options: Any) -> "Choice":
        """The same choice with some options changed. (`model_copy` would keep the cached id.)"""
        fields = {name: getattr(self, name) for name in Choice.model_fields}
        return Choice.model_validate(fields | {"options": self.options | options})


class Cell(Record):
    """One technique from each axis, on one workload."""

    label: str
    workload: Choice
    choices: dict[str, Choice]
    measure: Choice
    train: Train
    device: str
    """The type of device: cpu, cuda and so on."""
    versions: dict[str, str] = {}  # noqa: RUF012
    """Of torch, optlab and the libraries that its techniques need."""

    @cached_property
    def group(self) -> str:
        """Cells with the same group do the same work, so they can be compared."""
        return digest([self.workload.id, self.measure.id, self.train.identity(), self.device])

    @cached_property
    def id(self) -> str:
        """A hash of all that decides the cell's results. Labels and paths are no part of it."""
        choices = {axis: choice.id for axis, choice in self.choices.items()}
        return digest([self.group, choices, self.versions])

    @property
    def own_code(self) -> Choice | None:
        """The first of its choices that is the user's. A result's inputs start at its folder."""
        choices = (self.workload, *self.choices.values())
        return next((choice for choice in choices if choice.search_path), None)

    @property
    def search_path(self) -> tuple[str, ...]:
        return own.search_path if (own := self.own_code) else ()

    @property
    def slot(self) -> tuple[str, ...]:
        """What a user would call "the same cell" after changing its settings, code or libraries."""
        labels = (choice.label for choice in self.choices.values())
        return (self.workload.label, self.measure.name, self.device, *labels)

    def replace(self, **changes: Any) -> "Cell":
        """The same cell with some fields changed. (`model_copy` would keep the cached id.)"""
        return Cell(**({name: getattr(self, name) for name in Cell.model_fields} | changes))


class Trial(Record):
    """A cell with a seed: one process's work."""

    cell: Cell
    seed: int
    purpose: Literal["measure", "tune", "control"] = "measure"
    """Only `measure` trials make rows. A `control` repeats one, to show the machine's noise."""

    @cached_property
    def id(self) -> str:
        return digest([self.cell.id, self.seed, self.purpose])
