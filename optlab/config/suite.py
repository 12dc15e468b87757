"""A suite, and loading one from a file, a built-in name or a mapping."""

import glob
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from optlab import catalog
from optlab.catalog import AXES, SETTING_AXES
from optlab.catalog.option import as_switch, read_int
from optlab.config.choices import ChoiceReader, listed, unknown_key
from optlab.config.document import Document, parse_document, read_document
from optlab.config.exclusions import Exclusion, read_exclusions
from optlab.config.limits import MAX_CELLS, MAX_TRIALS
from optlab.config.overrides import apply_override
from optlab.config.recorded import read_recorded_suite
from optlab.config.records import Settings, read_record
from optlab.config.training import SettingValues, check_measure, read_training
from optlab.config.tunables import checked_tune
from optlab.errors import InputError, suggest
from optlab.files import existing
from optlab.schema.settings import MinEffect, Train, Tune
from optlab.schema.trial import Choice

SuiteSource = str | os.PathLike[str] | Mapping[str, Any]

KEYS = (
    "name",
    "description",
    "workload",
    "measure",
    "train",
    "seeds",
    "matrix",
    "vary",
    "exclude",
    "tune",
    "min_effect",
)


@dataclass(frozen=True)
class Suite:
    name: str
    description: str
    document: Document
    folder: Path
    """Where relative paths start."""
    workloads: list[Choice]
    measure: Choice
    train: Train
    seeds: list[int]
    mode: Literal["matrix", "vary"]
    axes: dict[str, list[Choice]]
    """Every axis, with its default where the suite leaves it out."""
    settings: dict[str, SettingValues]
    """The training settings that the suite lists as axes."""
    exclude: list[Exclusion]
    tune: Tune | None
    min_effect: MinEffect

    def resolved(self) -> dict[str, Any]:
        """The suite with every default written out. It loads as an equal suite."""
        axes = {axis: list(map(written, values)) for axis, values in self.axes.items()}
        settings = {
            axis: [to_jsonable_python(value) for value in values.values()]
            for axis, values in self.settings.items()
        }
        derived = {"steps"} if self.train.budget != "steps" else set()
        return {
            "name": self.name,
            "description": self.description,
            "workload": [written(choice) for choice in self.workloads],
            "measure": written(self.measure),
            "train": self.train.model_dump(mode="json", exclude=derived),
            "seeds": self.seeds,
            self.mode: axes | settings,
            "exclude": self.exclude,
            "tune": self.tune and self.tune.model_dump(mode="json"),
            "min_effect": self.min_effect.model_dump(),
        }


def written(choice: Choice) -> dict[str, Any]:
    """A choice as a suite would have it, with all its options."""
    target = {"target": choice.target} if choice.target else {}
    return {"name": choice.name, **target, "label": choice.label, **choice.options}


def built_in_suites() -> dict[str, Path]:
    folder = Path(str(resources.files("optlab") / "suites"))
    return dict(sorted((path.stem, path) for path in folder.glob("*.yaml")))


def load_suite(
    source: SuiteSource,
    overrides: Iterable[str] = (),
    backends: Callable[[list[Choice], float | None], Sequence[str]] = lambda *_: (),
) -> Suite:
    """`backends` lists dynamo's backends once the workloads' code is imported, within a timeout."""
    document, name, folder = _open(source)
    if not isinstance(document.value, dict):
        raise document.error(
            (), "a suite is a mapping with at least a workload, as `optlab init` writes"
        )
    for override in overrides:
        apply_override(document, override)
    # Keys that start with x- hold anchors, and mean nothing themselves.
    given = {key: value for key, value in document.value.items() if not key.startswith("x-")}
    _check_keys(document, given)

    reader = ChoiceReader(document, folder, lambda: backends(workloads, train.timeout))
    mode: Literal["matrix", "vary"] = "vary" if given.get("vary") is not None else "matrix"
    matrix = _axes_given(document, mode)
    seeds = _seeds(document)
    _check_size(document, mode, matrix, len(seeds))
    train, settings = read_training(document, mode, folder)
    workloads: list[Choice] = reader.read_axis("workload", given["workload"], ("workload",))
    axes = {
        axis: reader.read_axis(axis, matrix.get(axis, catalog.default(axis).name), (mode, axis))
        for axis in AXES
    }
    measure, *more = reader.read_axis("measure", given.get("measure"), ("measure",))
    if more:
        raise document.error(("measure",), "a suite has one measure")
    check_measure(document, mode, measure, train, settings)
    tune = None
    if given.get("tune") not in (None, 0) and as_switch(given["tune"]) is not False:
        tune = _settings(Tune, document, "tune")
        tune = checked_tune(document, tune, axes["optimizer"], measure, seeds)
    return Suite(
        name=document.text(("name",), given.get("name")) or name,
        description=document.text(("description",), given.get("description")),
        document=document,
        folder=folder,
        workloads=workloads,
        measure=measure,
        train=train,
        seeds=seeds,
        mode=mode,
        axes=axes,
        settings=settings,
        exclude=read_exclusions(document, axes | {"workload": workloads}, settings),
        tune=tune,
        min_effect=_settings(MinEffect, document, "min_effect"),
    )


def _open(source: SuiteSource) -> tuple[Document, str, Path]:
    if isinstance(source, Mapping):
        try:
            value = json.loads(json.dumps(dict(source), default=os.fspath))
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"suite: must hold only plain values ({error})") from None
        return Document(value, "suite"), "suite", Path.cwd()
    path, built_in = existing(Path(), os.fspath(source)), built_in_suites()
    if path and not path.is_dir():
        if recorded := read_recorded_suite(path):
            return recorded
        # Messages name the file as the user did. A file's name need not be valid UTF-8.
        document = read_document(Path(source) if os.path.exists(source) else path)
        return document, os.fsencode(path.stem).decode(errors="replace"), path.parent.resolve()
    if (name := str(source)) in built_in:
        return parse_document(built_in[name].read_text("utf-8"), name), name, Path.cwd()
    beside = glob.escape(os.path.dirname(name))
    patterns = [os.path.join(beside, f"*.{end}") for end in ("yaml", "yml", "json")]
    nearby = [each for pattern in patterns if "\0" not in name for each in glob.glob(pattern)]
    raise InputError(
        f"{source}: is neither a file nor a built-in suite. {suggest(name, [*built_in, *nearby])}"
    )


def _check_keys(document: Document, given: dict[str, Any]) -> None:
    for key in given:
        if key in AXES or key in Train.model_fields:
            home = "matrix" if key in AXES else "train"
            raise document.error((key,), f"unknown key here. Did you mean '{home}.{key}'?")
        if key not in KEYS:
            raise document.error((key,), unknown_key(key, KEYS))
    if "workload" not in given:
        raise document.error((), "needs a workload, such as `workload: gpt`")
    if given.get("matrix") is not None and given.get("vary") is not None:
        raise document.error(("vary",), "a suite has matrix or vary, not both")


def _axes_given(document: Document, mode: str) -> dict[str, Any]:
    matrix = document.value.get(mode) or {}
    if not isinstance(matrix, dict):
        raise document.error((mode,), "must map axes to values, such as `optimizer: [adamw, sgd]`")
    known = (*AXES, *SETTING_AXES)
    for axis in matrix:
        if axis in Train.model_fields and axis not in known:
            cause = f"cannot be an axis; set train.{axis}. These can: {', '.join(SETTING_AXES)}."
            raise document.error((mode, axis), cause)
        if axis not in known:
            raise document.error((mode, axis), f"unknown axis. {suggest(axis, known)}")
    return matrix


def _check_size(document: Document, mode: str, matrix: dict[str, Any], seeds: int) -> None:
    """Check the limits before reading any value, since locating a workload's data can be slow."""
    sizes = [len(listed(values, ())) for values in matrix.values()]
    cells = math.prod(sizes) if mode == "matrix" else 1 + sum(size - 1 for size in sizes)
    cells *= len(listed(document.value["workload"], ()))
    if cells > MAX_CELLS:
        cause = f"makes {cells:,} cells, and the limit is {MAX_CELLS:,}. Use vary, or split it."
        raise document.error((mode,), cause)
    if cells * seeds > MAX_TRIALS:
        cause = f"makes {cells * seeds:,} trials, and the limit is {MAX_TRIALS:,}. Split the suite."
        raise document.error(("seeds",), cause)


def _seeds(document: Document) -> list[int]:
    seeds: dict[int, None] = {}
    for key, item in listed(document.value.get("seeds", 0), ("seeds",)):
        if isinstance(item, str) and "," in item:
            raise document.error(key, f"'{item}' has a comma. Write a list in brackets: [{item}]")
        try:
            seed = read_int(item)
        except ValueError as error:
            raise document.error(key, str(error)) from None
        if not 0 <= seed < 2**63:
            raise document.error(key, f"must be from 0 to 2**63 - 1, not {seed}")
        if seed in seeds:
            raise document.error(key, f"{seed} is listed twice, which would overstate certainty")
        seeds[seed] = None
    if not seeds:
        raise document.error(("seeds",), "needs at least one value")
    return list(seeds)


def _settings(kind: type[Settings], document: Document, name: str) -> Settings:
    value = document.value.get(name)
    switched_on = kind is Tune and as_switch(value)
    return read_record(kind, None if switched_on else value, document, (name,))
