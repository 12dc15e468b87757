"""From the text of YAML 1.2 or JSON to its nodes, or to the line and cause of its fault."""

from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer, ComposerError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import Node
from ruamel.yaml.reader import ReaderError

from optlab.errors import InputError
from optlab.spec.limits import MAX_DEPTH, MAX_WRITTEN, TOO_DEEP, TOO_MANY
from optlab.spec.slips import slip_in, slip_in_lines


class _RefusalError(ComposerError):
    """Its cause is known, so it needs no guess."""


class _Composer(Composer):
    """Parsing is slow, so this stops at the first node past a limit."""

    is_json = False
    _nodes = _level = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes += 1
        if self._nodes > MAX_WRITTEN or self._level > MAX_DEPTH:
            cause = TOO_DEEP if self._level > MAX_DEPTH else TOO_MANY
            raise _RefusalError(None, None, cause, self.parser.peek_event().start_mark)
        start = self.parser.peek_event().start_mark.index
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        is_alias = node.start_mark.index < start
        if not is_alias and (slip := slip_in(node, self.is_json)):
            raise _RefusalError(None, None, slip[1], slip[0].start_mark)
        return node


def compose(text: str, source: str, yaml: YAML) -> Node | None:
    """The root of the one document that the text holds."""
    yaml.Composer = _Composer
    composer = yaml.composer
    composer.warn_double_anchors = False  # YAML allows it: an alias means the latest
    if text.lstrip().startswith("{"):
        composer.is_json = True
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
    # A line that is no `key: value` runs on into the next, where the parser first notices.
    before = [lines[0] - 1] if "mapping values" in cause or "flow mapping" in cause else []
    return slip_in_lines(text, [*lines, *before]) or (lines[0], cause)
