"""Dotted overrides, such as `train.steps=50` and `matrix.optimizer.0.lr=3e-4`."""

from typing import Any

from optlab.errors import InputError
from optlab.spec.document import Document, Key, parse_document


def apply_override(document: Document, override: str) -> None:
    place = f"override '{override}'"
    dotted, equals, text = override.partition("=")
    names = dotted.strip().split(".")
    if not equals or not all(names):
        raise InputError(f"{place}: write it as key=value, such as train.steps=50")
    value = parse_document(text, place).value
    if names[0] in ("matrix", "vary") and names[0] not in document.value:
        # Either word reaches the axes of a suite that uses the other.
        names[0] = next((key for key in ("matrix", "vary") if key in document.value), names[0])
    _assign(document, document.value, (), names, value, place)


def _assign(
    document: Document, holder: Any, key: Key, names: list[str], value: Any, place: str
) -> None:
    name, rest = names[0], names[1:]
    slot: Any = name
    if isinstance(holder, list):
        if not name.isdecimal():  # with no index, every item gets it
            for index in range(len(holder)):
                _assign(document, holder, key, [str(index), *names], value, place)
            return
        if (slot := int(name)) >= len(holder):
            raise InputError(f"{place}: there is no item {slot}; the {len(holder)} count from 0")
    here = (*key, slot)
    if not rest:
        holder[slot] = value
        document.places = {k: v for k, v in document.places.items() if k[: len(here)] != here}
        document.places[here] = place
        return
    child = holder[slot] if isinstance(holder, list) else holder.get(slot)
    if child is None:
        child = {}
        document.places[here] = place
    elif isinstance(child, str):
        child = {"target" if ":" in child else "name": child}
    elif not isinstance(child, dict | list):
        raise InputError(f"{place}: {'.'.join(map(str, here))} is one value, with no keys inside")
    if isinstance(child, dict) and rest[0] == "0" and len(rest) > 1:
        rest = rest[1:]  # a single value stands for a list of one
    holder[slot] = child
    _assign(document, child, here, rest, value, place)
