"""Looking up a technique by the name or on/off switch written in a suite."""

from typing import Any

from optlab import catalog
from optlab.catalog import AXES, Technique
from optlab.catalog.option import as_switch
from optlab.errors import InputError


def can_be_off(kind: str) -> bool:
    """Whether `off` or an empty value means the default of an axis, workload or measure."""
    return AXES[kind].can_be_off if kind in AXES else kind == "measure"


def technique_named(axis: str, word: Any) -> Technique:
    """Raises InputError without a file and line, which the caller adds."""
    switch = False if word is None else as_switch(word)
    if switch is False and can_be_off(axis):
        return catalog.default(axis)
    if switch and axis in AXES and (when_on := AXES[axis].when_on):
        return catalog.find(axis, when_on)
    name = str(word)
    if "," in name:
        raise InputError(f"'{name}' is several values. Write them in brackets: [{name}]")
    if axis == "optimizer" and "." in name and all(map(str.isidentifier, name.split("."))):
        target = ":".join(name.rsplit(".", 1))
        raise InputError(f"unknown optimizer '{name}'. If it is a class, write {target}.")
    return catalog.find(axis, name.removeprefix("torch.") if axis == "precision" else name)
