"""Reading YAML 1.2 or JSON into plain values, with the line number of each."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from optlab.catalog.option import comma_fault, has_decimal_comma, read_bool, read_float, read_int
from optlab.config.limits import MAX_BYTES, MAX_DEPTH, TOO_DEEP
from optlab.config.syntax import compose
from optlab.errors import InputError
from optlab.files import read_text

Key = tuple[str | int, ...]
_TAG = "tag:yaml.org,2002:"
_PLAIN = {_TAG + name for name in ("str", "timestamp", "value", "merge", "map", "seq")}
_CONSTRUCTED = {_TAG + name for name in ("null", "bool", "int", "float")}
_LONGEST_CAUSE = 2000


@dataclass
class Document:
    value: Any
    source: str
    places: dict[Key, str] = field(default_factory=dict)
    """Where each key was written: `suite.yaml:12`, or the override that set it."""
    unquoted: dict[Key, str] = field(default_factory=dict)
    """The source text of each unquoted scalar."""

    def place(self, key: Key) -> str:
        known = (key[:length] for length in range(len(key), -1, -1))
        return next((self.places[each] for each in known if each in self.places), self.source)

    def is_overridden(self, key: Key) -> bool:
        return key in self.places and self.places[key].startswith("override '")

    def error(self, key: Key, cause: str) -> InputError:
        """An error that names the place, the key and the cause."""
        if len(cause) > _LONGEST_CAUSE:  # it quotes a huge value
            cause = f"{cause[:200]} ... {cause[-200:]}"
        place, dotted = self.place(key), ".".join(map(str, key))
        quoted = place.removeprefix(f"override '{dotted}=")
        if (quotes_key := quoted != place) and cause.count(quoted[:-1]) > 1 and len(quoted) > 3:
            place = f"override '{dotted}'"  # the cause gives the value, and where it was looked for
        return InputError(
            f"{place}: {dotted}: {cause}" if key and not quotes_key else f"{place}: {cause}"
        )

    def text(self, key: Key, value: Any) -> str:
        """A name or label exactly as written, so that `1.10` does not become 1.1."""
        if isinstance(value, list | dict):
            raise self.error(key, f"must be text, not {value!r}. Put it in quotes.")
        return "" if value is None else self.unquoted.get(key, str(value))


def read_document(path: Path) -> Document:
    return parse_document(read_text(path, MAX_BYTES), str(path))


def parse_document(text: str, source: str) -> Document:
    yaml = YAML(typ="safe", pure=True)
    document = Document(None, source)
    if (root := compose(text, source, yaml)) is not None:
        document.value = _Builder(document, yaml).build(root, ())
    return document


class _Builder:
    def __init__(self, document: Document, yaml: YAML) -> None:
        self.document, self.yaml = document, yaml

    def build(self, node: Node, key: Key) -> Any:
        self.document.places.setdefault(key, self._place(node))
        self._check(node, len(key))
        if isinstance(node, ScalarNode):
            if not node.style:
                self.document.unquoted[key] = node.value
            return self._scalar(node, key)
        if not isinstance(node, MappingNode):
            return [self.build(item, (*key, index)) for index, item in enumerate(node.value)]
        mapping = {}
        for name_node, value_node in self._entries(node, len(key)).values():
            name = self._text(name_node, key)
            self.document.places[(*key, name)] = self._place(name_node)
            mapping[name] = self.build(value_node, (*key, name))
        return mapping

    def _entries(self, node: Node, depth: int) -> dict[str, tuple[Node, Node]]:
        """A mapping's entries. Its own keys override those that `<<` merges in."""
        own: dict[str, tuple[Node, Node]] = {}
        merged: dict[str, tuple[Node, Node]] = {}
        for name_node, value_node in node.value:
            self._check(name_node, depth)
            if not isinstance(name_node, ScalarNode):
                raise InputError(f"{self._place(name_node)}: a key must be a plain word")
            if name_node.tag == _TAG + "merge":
                parents = [value_node] if isinstance(value_node, MappingNode) else value_node.value
                if isinstance(parents, str) or not all(isinstance(p, MappingNode) for p in parents):
                    raise InputError(f"{self._place(name_node)}: << takes mappings")
                for parent in parents:
                    self._check(parent, depth)
                    merged = self._entries(parent, depth + 1) | merged
            elif name_node.value in own:
                first = own[name_node.value][0].start_mark.line + 1
                cause = f"is set twice, first on line {first}"
                raise InputError(f"{self._place(name_node)}: {name_node.value}: {cause}")
            else:
                own[name_node.value] = (name_node, value_node)
        return merged | own

    def _scalar(self, node: ScalarNode, key: Key) -> Any:
        if node.tag not in _CONSTRUCTED:
            return self._text(node, key)
        try:
            return self.yaml.constructor.construct_object(node)
        except (ValueError, KeyError, IndexError, OverflowError, YAMLError):
            raise self.document.error(key, f"cannot read {node.value[:40]!r}") from None

    def _text(self, node: Node, key: Key) -> str:
        try:
            # JSON escapes a character above U+FFFF as a surrogate pair, which this joins.
            return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16"))
        except UnicodeError:
            raise self.document.error(key, f"cannot read {node.value[:40]!r}") from None

    def _check(self, node: Node, depth: int) -> None:
        tag = node.tag
        if depth > MAX_DEPTH:  # aliases can nest deeper than the text does
            cause = TOO_DEEP
        elif tag not in _PLAIN and tag not in _CONSTRUCTED:
            cause = f"the tag {tag} is not supported; write plain values"
        else:
            return
        raise InputError(f"{self._place(node)}: {cause}")

    def _place(self, node: Node) -> str:
        return f"{self.document.source}:{node.start_mark.line + 1}"


def read_loose(
    document: Document,
    key: Key,
    value: Any,
    *,
    trust_quotes: bool = True,
    text_keys: re.Pattern[str] | None = None,
) -> Any:
    """Convert `no` and `off` to False, since as strings they are truthy, and refuse NaN.

    Quoted text stays text, unless quotes are not trusted: then `"0.1"` is a number too, except
    under a key that `text_keys` matches.
    """
    read_item = partial(read_loose, document, trust_quotes=trust_quotes, text_keys=text_keys)
    if isinstance(value, dict):
        return {name: read_item((*key, name), item) for name, item in value.items()}
    if isinstance(value, list):
        return [read_item((*key, index), item) for index, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        raise document.error(key, f"must be a finite number, not {value}")
    if not isinstance(value, str):
        return value
    keeps_quotes = trust_quotes or (text_keys and text_keys.search(str(key[-1])))
    if keeps_quotes and key not in document.unquoted:
        return value
    if has_decimal_comma(value):
        raise document.error(key, comma_fault(value) + ", or quote it if it is text" * trust_quotes)
    if value.lower() == "nan" or value.lstrip("-") == "Infinity":
        raise document.error(key, f"must be a finite number, not {value}")
    for read in (read_bool, *(() if trust_quotes else (_read_number,))):
        with suppress(ValueError):
            return read(value)
    return None if value == "None" else value


def _read_number(text: str) -> float:
    return read_int(text) if text.strip(" +-").replace("_", "").isdecimal() else read_float(text)
