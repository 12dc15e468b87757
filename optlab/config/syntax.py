"""From the text of YAML 1.2 or JSON to its nodes, or to the line and cause of its fault."""

from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer, ComposerError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent, Event
from ruamel.yaml.nodes import Node, ScalarNode
from ruamel.yaml.reader import ReaderError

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
from optlab.config.slips import slip_in, slip_in_lines
from optlab.errors import InputError


class _Composer(Composer):
    """Parsing is slow, so this stops at the first node past a limit. It expands no alias."""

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
            self._require(id(node) in self._sizes, TOO_DEEP, event)  # else it holds itself
            size = self._sizes[id(node)]
        elif slip := slip_in(node, self.is_json):
            raise ComposerError(None, None, slip[1], slip[0].start_mark)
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
    """The root of the one document that the text holds."""
    yaml.Composer = _Composer  # type: ignore[assignment]
    if text.lstrip().startswith("{"):
        yaml.composer.is_json = True
        text = text.replace("\t", " ")  # JSON may be indented with tabs; YAML may not
    try:
        return yaml.compose(text)
    except MarkedYAMLError as error:
        line, cause = _explained(error, text)
        raise InputError(f"{source}:{line + 1}: {cause}") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{source}:{line}: has a control character") from None
    except (YAMLError, ValueError, AssertionError, OverflowError) as error:
        raise InputError(f"{source}: is not YAML or JSON: {error}") from None


def _explained(error: MarkedYAMLError, text: str) -> tuple[int, str]:
    lines = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
    cause = ", ".join(filter(None, [error.context, error.problem]))
    if isinstance(error, ComposerError):
        return lines[0], cause
    # A line that is no `key: value` runs on into later ones, where the parser first notices.
    runs_on = "mapping values" in cause or "flow mapping" in cause
    before = [lines[0] - 1, lines[0] - 2, 0] if runs_on else []
    return slip_in_lines(text, [*lines, *before]) or (lines[0], cause)
