"""Parsing YAML 1.2 or JSON into nodes, within the size limits and without silent typos."""

import re
from itertools import groupby, pairwise
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer, ComposerError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent, Event
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from optlab.catalog.option import comma_fault
from optlab.config.limits import (
    MAX_CHARACTERS,
    MAX_DEPTH,
    MAX_VALUES,
    MAX_WRITTEN,
    TOO_DEEP,
    TOO_LARGE,
    TOO_LONG,
    TOO_MANY,
)
from optlab.errors import InputError

_Typo = tuple[Node, str]
"""The node, and the error message."""

_WHOLE = re.compile(r"[-+]?\d+")
_FRACTION = re.compile(r"\d+([eE][-+]?\d+)?")
_ODD_SPACE = "[\xa0\u2000-\u200b\u202f\u3000\ufeff]"
_MISPLACED_SPACE = re.compile(f"^-?{_ODD_SPACE}|:{_ODD_SPACE}")
_ODD_SPACE_CAUSE = "has a no-break or invisible space, as text from a web page does. Retype it."


class _Composer(Composer):
    """Stops at the first node past a limit, since parsing is slow. It expands no aliases."""

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False  # YAML allows them: an alias means the latest
        self.is_json = False
        self._written = self._level = self._values = self._characters = 0
        self._sizes: dict[int, tuple[int, int]] = {}
        """The values and characters that each anchored node expands to."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        values, characters = self._values, self._characters
        self._written += 1
        self._require(self._written <= MAX_WRITTEN, TOO_MANY, event)
        self._require(self._level <= MAX_DEPTH, TOO_DEEP, event)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        if isinstance(event, AliasEvent):
            self._require(id(node) in self._sizes, TOO_DEEP, event)  # else it is recursive
            size = self._sizes[id(node)]
        elif typo := _typo_in(node, self.is_json):
            raise ComposerError(None, None, typo[1], typo[0].start_mark)
        else:
            size = 1, len(node.value) if isinstance(node, ScalarNode) else 0
        self._values += size[0]
        self._characters += size[1]
        self._require(self._values <= MAX_VALUES, TOO_LARGE, event)
        self._require(self._characters <= MAX_CHARACTERS, TOO_LONG, event)
        if event.anchor is not None:
            self._sizes[id(node)] = self._values - values, self._characters - characters
        return node

    def _require(self, holds: bool, cause: str, event: Event) -> None:
        if not holds:
            raise ComposerError(None, None, cause, event.start_mark)


def compose(text: str, source: str, yaml: YAML) -> Node | None:
    """The root node of the text's single YAML document."""
    yaml.Composer = _Composer  # type: ignore[assignment]
    if text.lstrip().startswith("{"):
        yaml.composer.is_json = True
        text = text.replace("\t", " ")  # JSON may be indented with tabs; YAML may not
    try:
        return yaml.compose(text)
    except MarkedYAMLError as error:
        line, *others = (mark.line for mark in (error.problem_mark, error.context_mark) if mark)
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if "mapping values" in cause:  # YAML notices a line that is no `key: value` only later
            cause += ". Check that this line and those above it are written as `key: value`."
        cause += "".join(f" (it starts on line {start + 1})" for start in others if start != line)
        raise InputError(f"{source}:{line + 1}: {cause}") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{source}:{line}: has a control character") from None
    except (YAMLError, ValueError, AssertionError, OverflowError) as error:
        raise InputError(f"{source}: is not YAML or JSON: {error}") from None


def _typo_in(node: Node, is_json: bool) -> _Typo | None:
    """A typo that is valid YAML, and so would silently be read as something else."""
    if isinstance(node, ScalarNode):
        odd = not node.style and not node.value.isascii() and _MISPLACED_SPACE.search(node.value)
        return (node, _ODD_SPACE_CAUSE) if odd else None
    if isinstance(node, SequenceNode) and node.flow_style:
        return _in_list(node.value, is_json)
    if isinstance(node, MappingNode) and node.flow_style:
        return _in_mapping(node, is_json)
    return None


def _in_mapping(node: MappingNode, is_json: bool) -> _Typo | None:
    """In `{lr: 0,001}` the comma ends the value, and the rest becomes a key that has none."""
    before = None
    for name, value in node.value:
        empty = _is_plain(value) and not value.value
        if empty and is_json and getattr(name, "style", None) == '"':
            return name, f"is not JSON: '{name.value}' has no value"
        if empty and _is_plain(name):
            if before and _could_be_one_number(before, name):
                return name, comma_fault(f"{before.value},{name.value}")
            if re.match(r"[\w-]+:.", name.value):
                return name, f"'{name.value}' needs a space after the colon"
            if name.value.endswith(")"):
                return name, "has a list in round brackets. Write it in square ones."
        before = value
    return None


def _in_list(items: list[Node], is_json: bool) -> _Typo | None:
    """`[0,1,2]` is three numbers; `[0,9, 0,99]`, `[0,05]` and `[1,5e-3]` hold decimal commas."""
    pairs = list(pairwise(items))
    tight = [_adjacent(*pair) for pair in pairs]
    # Mixing ", " and "," with never two bare commas in a row indicates decimal commas.
    spaced = not all(tight) and all(len(list(run)) == 1 for bare, run in groupby(tight) if bare)
    for left, right in pairs:
        if _could_be_one_number(left, right):
            exponent = not right.value.isdecimal() and not is_json
            if spaced or exponent or re.match(r"0\d", right.value):
                fault = comma_fault(f"{left.value},{right.value}")
                return left, f"{fault}, or a space after it if these are two numbers"
    return None


def _could_be_one_number(left: Node, right: Node) -> bool:
    if not (_is_plain(left) and _is_plain(right) and _adjacent(left, right)):
        return False
    return bool(_WHOLE.fullmatch(left.value) and _FRACTION.fullmatch(right.value))


def _adjacent(left: Node, right: Node) -> bool:
    """Whether only a comma, with no space, separates the two nodes."""
    return bool(right.start_mark.index == left.end_mark.index + 1)


def _is_plain(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style
