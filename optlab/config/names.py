"""The technique that a word in a suite means."""

from typing import Any

from optlab import catalog
from optlab.catalog import Technique
from optlab.catalog.option import as_switch
from optlab.errors import InputError

NEVER_OFF = ("workload", "optimizer", "precision")
_WHEN_ON = {"compile": "inductor", "checkpointing": "recompute", "adapter": "lora"}
"""What other trainers' switches of these names turn on."""


def technique_named(axis: str, word: Any) -> Technique:
    """Raises InputError with the cause alone."""
    switch = False if word is None else as_switch(word)
    if switch is False and axis not in NEVER_OFF:
        return catalog.default(axis)
    if switch and axis in _WHEN_ON:
        return catalog.find(axis, _WHEN_ON[axis])
    name = str(word)
    if "," in name:
        raise InputError(f"'{name}' is several values. Write them in brackets: [{name}]")
    if axis == "optimizer" and "." in name and all(map(str.isidentifier, name.split("."))):
        target = ":".join(name.rsplit(".", 1))
        raise InputError(f"unknown optimizer '{name}'. If it is a class, write {target}.")
    return catalog.find(axis, name.removeprefix("torch.") if axis == "precision" else name)
