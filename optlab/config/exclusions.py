"""A suite's `exclude` list."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from optlab import catalog
from optlab.config.choices import listed, technique_named
from optlab.config.document import Document, Key, read_loose
from optlab.config.training import SettingValues, matching_labels
from optlab.errors import InputError, suggest
from optlab.schema.trial import Choice

Exclusion = dict[str, list[Any]]
"""Maps axes to the values that the exclusion matches, each as `{"label": ...}`."""


def read_exclusions(
    document: Document, axes: Mapping[str, list[Choice]], settings: Mapping[str, SettingValues]
) -> list[Exclusion]:
    exclusions = []
    for key, item in listed(document.value.get("exclude") or [], ("exclude",)):
        if not isinstance(item, dict) or not item:
            raise document.error(key, "must name values by axis, such as {optimizer: prodigy}")
        exclusion: Exclusion = {}
        for axis, wanted in item.items():
            if axis not in axes and axis not in settings:
                hint = suggest(axis, [*axes, *settings])
                raise document.error(
                    (*key, axis),
                    f"is no axis of this suite. {hint}"
                    if axis in catalog.SETTING_AXES
                    else f"unknown axis. {hint}",
                )
            exclusion[axis] = []
            for place, value in listed(wanted, (*key, axis)):
                if axis in settings:
                    labels = matching_labels(document, place, axis, value, settings[axis])
                else:
                    labels = [each.label for each in _matching(document, place, value, axes[axis])]
                exclusion[axis] += [{"label": label} for label in labels]
        exclusions.append(exclusion)
    return exclusions


def is_excluded(exclusions: list[Exclusion], labels: Mapping[str, str]) -> bool:
    """`labels` has a cell's label on each axis, and its workload's."""
    return any(
        all({"label": labels[axis]} in values for axis, values in exclusion.items())
        for exclusion in exclusions
    )


def _matching(document: Document, key: Key, value: Any, choices: list[Choice]) -> list[Choice]:
    """The choices that match a label, a name, or a mapping of a name or label and options."""
    axis = choices[0].axis
    if isinstance(value, dict):
        wanted = read_loose(document, key, value) if any(c.target for c in choices) else value
        if "label" in value:
            label = document.text((*key, "label"), value["label"])
            forms = [each.label for each in choices if label in each.labels]
            wanted = wanted | {"label": label if label in forms or not forms else forms[0]}
        found = [choice for choice in choices if _agrees(choice, wanted)]
        if not found:
            raise document.error(key, f"matches no {axis} of this suite")
        return found
    word = name = document.text(key, value)
    labels = [choice.label for choice in choices]
    if word not in labels and (found := [each for each in choices if word in each.labels]):
        return [each for each in choices if each in found or each.name == word]
    try:
        name = technique_named(axis, value).name
    except InputError:
        if word not in labels and all(word != choice.name for choice in choices):
            hint = suggest(word, dict.fromkeys([*labels, *catalog.techniques(axis)]))
            raise document.error(key, f"unknown {axis} '{word}'. {hint}") from None
    # A known name that an override has removed from the axis just matches nothing.
    return [choice for choice in choices if word == choice.label or name == choice.name]


def _agrees(choice: Choice, wanted: dict[str, Any]) -> bool:
    has = {"name": choice.name, "label": choice.label, **choice.options}
    for name, value in wanted.items():
        with suppress(ValueError):
            if name == "name":
                value = technique_named(choice.axis, value).name
            elif name in choice.technique.options:
                value = choice.technique.options[name].read(value)
        if has.get(name) != value:
            return False
    return True
