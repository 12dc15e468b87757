"""Reading YAML 1.2 or JSON into plain values, with the line of each."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError

from optlab.errors import InputError
from optlab.files import read_text

MAX_BYTES = 128 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""After aliases are expanded."""

Key = tuple[str | int, ...]
_TAG = "tag:yaml.org,2002:"
_PLAIN = {_TAG + name for name in ("str", "timestamp", "value", "merge", "map", "seq")}
_CONSTRUCTED = {_TAG + name for name in ("null", "bool", "int", "float")}


@dataclass
class Document:
    value: Any
    source: str
    places: dict[Key, str] = field(default_factory=dict)
    """Where each key was written: `suite.yaml:12`, or the override that set it."""

    def error(self, key: Key, cause: str) -> InputError:
        """An error that names the place, the key and the cause."""
        known = next((key[:n] for n in range(len(key), -1, -1) if key[:n] in self.places), None)
        place = self.source if known is None else self.places[known]
        dotted = ".".join(map(str, key))
        return InputError(f"{place}: {dotted}: {cause}" if key else f"{place}: {cause}")


def read_document(path: Path) -> Document:
    return parse_document(read_text(path, MAX_BYTES), str(path))


def parse_document(text: str, source: str) -> Document:
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs; YAML may not
    _check_brackets(text, source)
    yaml = YAML(typ="safe", pure=True)
    document = Document(None, source)
    try:
        root = yaml.compose(text)
    except RecursionError:
        raise InputError(f"{source}: is nested deeper than the limit of {MAX_DEPTH}") from None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if "'\\t'" in cause:
            cause = "has a tab. YAML is indented with spaces."
        raise InputError(f"{source}:{mark.line + 1}: {cause}") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{source}:{line}: has a control character") from None
    except (YAMLError, ValueError, AssertionError, OverflowError) as error:
        raise InputError(f"{source}: is not YAML or JSON: {error}") from None
    if root is not None:
        document.value = _Builder(document, yaml).build(root, ())
    return document


def _check_brackets(text: str, source: str) -> None:
    """The scanner takes quadratic time in the depth of brackets, so refuse great depths first."""
    depth = 0
    for bracket in re.finditer(r"[\[\]{}]", text):
        depth = depth + 1 if bracket[0] in "[{" else max(0, depth - 1)
        if depth > 4 * MAX_DEPTH:
            line = text.count("\n", 0, bracket.start()) + 1
            raise InputError(f"{source}:{line}: is nested deeper than the limit of {MAX_DEPTH}")


class _Builder:
    def __init__(self, document: Document, yaml: YAML) -> None:
        self.document, self.yaml, self.values = document, yaml, 0

    def build(self, node: Node, key: Key) -> Any:
        self.document.places.setdefault(key, self._place(node))
        self._count(node, len(key))
        if isinstance(node, ScalarNode):
            return self._scalar(node, key)
        if not isinstance(node, MappingNode):
            return [self.build(item, (*key, index)) for index, item in enumerate(node.value)]
        mapping = {}
        for name_node, value_node in self._entries(node, len(key)).values():
            name = self._scalar(ScalarNode(_TAG + "str", name_node.value), key)
            self.document.places[(*key, name)] = self._place(name_node)
            mapping[name] = self.build(value_node, (*key, name))
        return mapping

    def _entries(self, node: Node, depth: int) -> dict[str, tuple[Node, Node]]:
        """A mapping's own entries over those that `<<` merges in."""
        own: dict[str, tuple[Node, Node]] = {}
        merged: dict[str, tuple[Node, Node]] = {}
        for name_node, value_node in node.value:
            self._count(name_node, depth)
            if not isinstance(name_node, ScalarNode):
                raise InputError(f"{self._place(name_node)}: a key must be a plain word")
            if name_node.tag == _TAG + "merge":
                parents = [value_node] if isinstance(value_node, MappingNode) else value_node.value
                if isinstance(parents, str) or not all(isinstance(p, MappingNode) for p in parents):
                    raise InputError(f"{self._place(name_node)}: << takes mappings")
                for parent in parents:
                    self._count(parent, depth)
                    merged = self._entries(parent, depth + 1) | merged
            elif name_node.value in own:
                first = own[name_node.value][0].start_mark.line + 1
                cause = f"is set twice, first on line {first}"
                raise InputError(f"{self._place(name_node)}: {name_node.value}: {cause}")
            else:
                own[name_node.value] = (name_node, value_node)
        return merged | own

    def _scalar(self, node: ScalarNode, key: Key) -> Any:
        try:
            if node.tag in _CONSTRUCTED:
                return self.yaml.constructor.construct_object(node)
            # JSON spells a character outside the basic plane as two escapes.
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except (ValueError, KeyError, IndexError, YAMLError):
            raise self.document.error(key, f"cannot read {node.value[:40]!r}") from None

    def _count(self, node: Node, depth: int) -> None:
        self.values += 1
        if depth > MAX_DEPTH:
            cause = f"is nested deeper than the limit of {MAX_DEPTH}"
        elif self.values > MAX_VALUES:
            cause = f"expands to more than the limit of {MAX_VALUES:,} values"
        elif node.tag not in _PLAIN and node.tag not in _CONSTRUCTED:
            cause = f"the tag {node.tag} is not supported; write plain values"
        else:
            return
        raise InputError(f"{self._place(node)}: {cause}")

    def _place(self, node: Node) -> str:
        return f"{self.document.source}:{node.start_mark.line + 1}"
