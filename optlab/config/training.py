"""A suite's `train`: its budget, its initial weights, and the settings that are axes."""

import os
from pathlib import Path
from typing import Any

from optlab.catalog import SETTING_AXES
from optlab.catalog.traits import Trait
from optlab.config.choices import listed
from optlab.config.document import Document, Key
from optlab.config.records import read_record
from optlab.files import existing, file_digest
from optlab.schema.settings import BUDGETS, Schedule, Train
from optlab.schema.trial import Choice

SettingValues = dict[str, Any]
"""The values of one setting by label, the baseline's first."""


def read_training(
    document: Document, mode: str, folder: Path
) -> tuple[Train, dict[str, SettingValues]]:
    """`train`, and the values of each of its keys that `matrix` or `vary` lists."""
    train = read_record(Train, document.value.get("train"), document, ("train",))
    matrix = document.value.get(mode) or {}
    settings = {axis: _read_axis(document, (mode, axis)) for axis in matrix if axis in SETTING_AXES}
    budgets = [key for key in BUDGETS if key in train.model_fields_set and getattr(train, key)]
    if len(budgets) > 1:
        cause = f"a suite has one budget, and train.{budgets[0]} is set too. Drop either."
        raise document.error(("train", budgets[1]), cause)
    if "steps" in settings and train.budget != "steps":
        cause = f"a suite has one budget, and {mode}.steps is set too. Drop either."
        raise document.error(("train", train.budget), cause)
    if train.count_compile and not train.seconds:
        raise document.error(("train", "count_compile"), "needs a budget of train.seconds")
    for axis in settings.keys() - {"schedule"}:
        if document.is_overridden(("train", axis)) and not document.is_overridden((mode, axis)):
            cause = f"would change nothing, as it is an axis of this suite. Set {mode}.{axis}."
            raise document.error(("train", axis), cause)
    in_order = {axis: settings[axis] for axis in SETTING_AXES if axis in settings}
    return _with_initial_weights(train, document, folder), in_order


def check_measure(
    document: Document, mode: str, measure: Choice, train: Train, settings: dict[str, SettingValues]
) -> None:
    """Refuse a budget or an axis that the measure would ignore."""
    if Trait.TRAINS in measure.traits and Trait.STEP_ALONE not in measure.traits:
        return
    if train.budget in ("epochs", "seconds"):
        cause = f"is a budget for training. Give measure: {measure.name} a number of steps."
        raise document.error(("train", train.budget), cause)
    applied = ("clip",) if Trait.TRAINS in measure.traits else ("batch_size",)
    for axis in settings.keys() - {*applied, "steps"}:
        cause = f"changes nothing that measure: {measure.name} times. Drop either."
        raise document.error((mode, axis), cause)


def matching_labels(
    document: Document, key: Key, axis: str, wanted: Any, values: SettingValues
) -> list[str]:
    """The labels of the values that an exclusion names. A schedule's name matches all its forms."""
    if isinstance(wanted, dict) and "label" in wanted:
        return [label for label in values if label == wanted["label"]]
    value = _read_value(document, key, axis, wanted)
    if isinstance(value, Schedule) and isinstance(wanted, str):
        return [label for label, each in values.items() if each.name == value.name]
    return [label for label, each in values.items() if each == value]


def _read_axis(document: Document, key: tuple[str, str]) -> SettingValues:
    mode, axis = key
    given = document.value[mode][axis]
    if given == [] or (given is None and axis != "clip"):
        raise document.error(key, "needs at least one value")
    values: list[Any] = []
    for place, item in listed(given, key):
        if (value := _read_value(document, place, axis, item)) in values:
            raise document.error(place, "is listed twice")
        values.append(value)
    return setting_labels(axis, values)


def setting_labels(axis: str, values: list[Any]) -> SettingValues:
    return {f"{axis}={_describe(value, values)}": value for value in values}


def _read_value(document: Document, key: Key, axis: str, value: Any) -> Any:
    if axis == "schedule" and isinstance(value, str | dict):
        # What `train.schedule` sets, such as the warm-up, holds for each schedule of the axis.
        common, own = (
            {"name": each} if isinstance(each, str) else each or {}
            for each in ((document.value.get("train") or {}).get("schedule"), value)
        )
        value = common | own
    return getattr(read_record(Train, {axis: value}, document, key, skip=1), axis)


def _describe(value: Any, values: list[Any]) -> str:
    """A number; or a schedule's name, and what sets it apart from others of that name."""
    if not isinstance(value, Schedule):
        return str(value).removesuffix(".0")
    namesakes = [each for each in values if each.name == value.name]
    differing = [
        f"{key}={_describe(own, [])}"
        for key, own in value
        if any(getattr(each, key) != own for each in namesakes)
    ]
    return " ".join([value.name, *differing])


def _with_initial_weights(train: Train, document: Document, folder: Path) -> Train:
    if train.init_from is None:
        return train.model_copy(update={"init_digest": None, "init_strict": True})
    found = existing(folder, train.init_from)
    if found is None or not found.is_file():
        cause = f"there is no file {folder / train.init_from}. Paths start at the suite's folder."
        raise document.error(("train", "init_from"), cause)
    path = Path(os.path.abspath(found))
    return train.model_copy(update={"init_from": str(path), "init_digest": file_digest(path)})
