"""Choices, cells and trials, and the hashes that identify them."""

import hashlib
import json
from functools import cache, cached_property
from pathlib import PurePath
from typing import Any, Literal

from pydantic import field_validator

from optlab import catalog
from optlab.catalog import AXES, Technique
from optlab.catalog.host import Need
from optlab.catalog.param_groups import merged_options, rule_order
from optlab.catalog.traits import Trait
from optlab.schema.settings import Record, Train

_IN_EVERY_ID = frozenset(
    (
        "optimizer",
        "precision",
        "compile",
        "layers",
        "adapter",
        "checkpointing",
        "update",
        "parallel",
    )
)
"""The axes of format 1. A later axis enters an id only when it is not at its default."""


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
    """Hashes of the files that options and `target` name. They replace the paths in ids."""
    twin: int = 0
    """How many identical choices precede this one on its axis. It keeps their ids distinct.
    """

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
        order = rule_order(self.options) if self.axis == "optimizer" else []
        return digest([self.name, self.options | self.digests, self.twin, *order])

    @property
    def is_default(self) -> bool:
        """Whether it is its axis's default technique, with any options."""
        return self.axis in AXES and self.name == AXES[self.axis].default.name and not self.target

    @property
    def function(self) -> str | None:
        """For a workload that is named after its target's module, the target's function."""
        where, _, attribute = (self.target or "").rpartition(":")
        module = PurePath(where).stem if where.endswith(".py") else where.rpartition(".")[2]
        named_after = self.axis == "workload" and self.name == module
        return attribute.rpartition(".")[2] if named_after else None

    @property
    def labels(self) -> tuple[str, ...]:
        """Every form of its label: a workload's may begin with `module:function`, or either part.

        The first is the same for all forms. Release 0.1.0 labelled a workload by its module.
        """
        first, space, rest = self.label.partition(" ")
        starts = (f"{self.name}:{self.function}", self.name, self.function)
        if self.function and first in starts:
            return tuple(f"{start}{space}{rest}" for start in starts)
        return (self.label,)

    def with_options(self, **options: Any) -> "Choice":
        """The same choice with some options changed. (`model_copy` would keep the cached id.)"""
        fields = {name: getattr(self, name) for name in Choice.model_fields}
        return Choice.model_validate(fields | {"options": merged_options(self.options, options)})


@cache
def default_choice(axis: str) -> Choice:
    entry = AXES[axis].default
    return Choice(axis=axis, name=entry.name, label=entry.name, options=entry.with_defaults({}))


class Setting(Record):
    """A value of a training setting that a suite lists as an axis."""

    label: str
    first: bool
    """It is the baseline's value."""


class Cell(Record):
    """One value from each axis, on one workload."""

    label: str
    workload: Choice
    choices: dict[str, Choice]
    """By axis. One that a stored cell lacks reads as its default."""
    measure: Choice
    train: Train
    varied: dict[str, Setting] = {}  # noqa: RUF012
    """The keys of `train` that are axes of its suite."""
    device: str
    """The type of device: cpu, cuda and so on."""
    versions: dict[str, str] = {}  # noqa: RUF012
    """The versions of torch, optlab and the libraries that its techniques need."""

    @field_validator("choices")
    @classmethod
    def _on_every_axis(cls, choices: dict[str, Choice]) -> dict[str, Choice]:
        return {axis: default_choice(axis) for axis in AXES} | choices

    @cached_property
    def group(self) -> str:
        """Cells with the same group differ only along axes, so they are compared in one table."""
        return self._work(self.train.as_asked() | dict.fromkeys(self.varied, "varied"))

    @cached_property
    def id(self) -> str:
        """A hash of all that decides the cell's results. Labels and paths are no part of it."""
        choices = {
            axis: choice.id
            for axis, choice in self.choices.items()
            if axis in _IN_EVERY_ID or axis not in AXES or choice.id != default_choice(axis).id
        }
        # Every release counts as the first. A stored result has a hash of the code that ran it.
        versions = {x: "0.1.0" if x == "torch-optlab" else v for x, v in self.versions.items()}
        return digest([self._work(self.train.identity()), choices, versions])

    def _work(self, settings: dict[str, Any]) -> str:
        return digest([self.workload.id, self.measure.id, settings, self.device])

    @property
    def labels(self) -> dict[str, str]:
        """Its label on each axis."""
        return {axis: value.label for axis, value in (self.choices | self.varied).items()}

    @property
    def ranks(self) -> int:
        return int(self.choices["parallel"].options.get("ranks", 1))

    @property
    def compiles(self) -> bool:
        return any(Trait.COMPILED in choice.traits for choice in self.choices.values())

    @property
    def samples_per_step(self) -> int:
        return self.train.batch_size * self.train.accumulation * self.ranks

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
        labels = (f"{axis}: {label}" for axis, label in self.labels.items())
        return (self.workload.labels[0], self.measure.name, self.device, *labels)

    def with_train(self, **settings: Any) -> "Cell":
        return self.replace(train=self.train.model_copy(update=settings))

    def replace(self, **changes: Any) -> "Cell":
        """The same cell with some fields changed. (`model_copy` would keep the cached id.)"""
        return Cell(**({name: getattr(self, name) for name in Cell.model_fields} | changes))


class Trial(Record):
    """A cell with a seed: one process's work."""

    cell: Cell
    seed: int
    purpose: Literal["measure", "tune", "control", "calibrate", "count", "estimate"] = "measure"
    """Only `measure` trials make rows. A `control` repeats one, to show the machine's noise.

    `calibrate` times a few steps, `count` counts the samples of an epoch, and `estimate` predicts
    the memory.
    """
    memory_bytes: int | None = None
    """The limit for which an `estimate` finds the largest batch."""

    @cached_property
    def id(self) -> str:
        asked = {"calibrate": self.cell.train.seconds, "estimate": self.memory_bytes}
        extra = [asked[self.purpose]] if self.purpose in asked else []
        return digest([self.cell.id, self.seed, self.purpose, *extra])

    @property
    def processes(self) -> int:
        """An estimate traces one rank, with stand-ins for the others."""
        return 1 if self.purpose == "estimate" else self.cell.ranks

    @property
    def is_preliminary(self) -> bool:
        """Whether its result decides what the suite's own trials will be."""
        return self.purpose not in ("measure", "control")
