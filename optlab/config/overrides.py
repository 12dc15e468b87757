"""Dotted overrides, such as `train.steps=50` and `matrix.optimizer.0.lr=3e-4`."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from optlab.catalog.option import as_switch
from optlab.config.document import Document, Key, parse_document
from optlab.config.limits import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_LARGE
from optlab.errors import InputError
from optlab.schema.settings import BUDGETS


def apply_override(document: Document, override: str) -> None:
    place = f"override '{override if len(override) < 200 else override[:200] + '...'}'"
    dotted, equals, text = override.partition("=")
    names = dotted.strip().lstrip("+").split(".")  # Hydra adds a key with +
    if not equals or not all(names):
        raise InputError(f"{place}: write it as key=value, such as train.steps=50")
    if len(names) > MAX_DEPTH:
        raise InputError(f"{place}: {TOO_DEEP}")
    if names[0] in ("matrix", "vary") and names[0] not in document.value:
        # Either word reaches the axes of a suite that uses the other.
        names[0] = next((key for key in ("matrix", "vary") if key in document.value), names[0])
    _Override(document, _parsed(text, place), place).assign(document.value, (), names)
    _keep_one_budget(document.value, names)


def _keep_one_budget(suite: dict[str, Any], names: list[str]) -> None:
    """A budget that an override sets replaces the suite's own, whatever its unit."""
    train = suite.get("train")
    if not isinstance(train, dict) or names[0] not in ("train", "matrix", "vary"):
        return
    if len(names) == 2 and names[1] in BUDGETS and isinstance(section := suite[names[0]], dict):
        others = {*BUDGETS, *["count_compile"] * (names[1] != "seconds")} - {names[1]}
        if section[names[1]] is not None:
            suite["train"] = {key: value for key, value in train.items() if key not in others}


def _parsed(text: str, place: str) -> Document:
    if re.match(r"""\s*(?![\s\[{"'])(.*\s)?#""", text) and text.isprintable():
        return Document(text.strip(), place)  # an argument has no comment: `run #2` is all text
    try:
        return parse_document(text, place)
    except InputError as error:
        raise InputError(str(error).replace(f"{place}:1:", f"{place}:", 1)) from None


@dataclass
class _Override:
    document: Document
    given: Document
    place: str
    values: int = 0

    def assign(self, holder: Any, key: Key, names: list[str]) -> None:
        name, rest = names[0], names[1:]
        slot: Any = name
        if isinstance(holder, list):
            if not name.isdecimal():  # with no index, every item gets it
                for index in range(len(holder)):
                    self.assign(holder, key, [str(index), *names])
                return
            if len(name) > 9 or (slot := int(name)) >= len(holder):
                raise self._error(
                    f"there is no item {name}; the list has {len(holder)}, counted from 0"
                )
        here = (*key, slot)
        child = holder[slot] if isinstance(holder, list) else holder.get(slot)
        has_items = isinstance(child, list) or (isinstance(child, dict) and "0" in child)
        if rest[:1] == ["0"] and not has_items:
            rest = rest[1:]  # a single value counts as a list of one
        if not rest:
            self._replace(holder, here, child)
            return
        if child is None or (here == ("tune",) and as_switch(child) is not None):
            child = {}
            self.document.places[here] = self.place
        elif isinstance(child, str):
            child = {"target" if ":" in child else "name": child}
        elif not isinstance(child, dict | list):
            raise self._error(f"{'.'.join(map(str, here))} is one value, with no keys inside")
        holder[slot] = child
        self.assign(child, here, rest)

    def _replace(self, holder: Any, here: Key, old: Any) -> None:
        self.values += len(self.given.places)
        if self.values > MAX_VALUES:
            raise self._error(TOO_LARGE)
        for key in _keys(old, here):
            self.document.places.pop(key, None)
            self.document.unquoted.pop(key, None)
        holder[here[-1]] = copy.deepcopy(self.given.value)  # a later override may change one copy
        self.document.places[here] = self.place
        self.document.unquoted |= {(*here, *k): text for k, text in self.given.unquoted.items()}

    def _error(self, cause: str) -> InputError:
        return InputError(f"{self.place}: {cause}")


def _keys(value: Any, key: Key) -> Iterator[Key]:
    yield key
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _keys(item, (*key, name))
