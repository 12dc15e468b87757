"""Slips of typing that YAML would misread, or refuse without naming them."""

import re
from itertools import groupby, pairwise

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from optlab.catalog.option import comma_fault

Slip = tuple[Node, str]
"""Where it is, and its cause."""

_WHOLE = re.compile(r"[-+]?\d+")
_FRACTION = re.compile(r"\d+([eE][-+]?\d+)?")
_ODD_SPACE = "[\xa0\u2000-\u200b\u202f\u3000\ufeff]"
_MISPLACED_SPACE = re.compile(f"^-?{_ODD_SPACE}|:{_ODD_SPACE}")
_ODD_SPACE_CAUSE = "has a no-break or invisible space, as text from a web page does. Retype it."
_IN_A_LINE = {
    r"^\s*```": "has a Markdown fence (```). Delete that line.",
    r"\t": "has a tab. Write spaces in its place.",
    _ODD_SPACE: _ODD_SPACE_CAUSE,
    r"(^|\s)(//|/\*)": "has a comment in C's style. Delete it, or start it with #.",
    r'"[A-Za-z.]*:?\\[^"]*"': "has a backslash in double quotes. Write / or use single quotes.",
    r"^\s*[\w-]+:[^\s:]": "needs a space after the colon",
    r"^\s*[\w.-]+\s*=": "has key = value. Write key: value.",
}


def slip_in_lines(text: str, numbers: list[int]) -> tuple[int, str] | None:
    """The likely cause of a syntax error, from the lines that the parser blames, counted from 0."""
    lines = text.split("\n")
    for pattern, cause in _IN_A_LINE.items():
        for number in numbers:
            line = lines[number][:500] if 0 <= number < len(lines) else ""
            if re.search(pattern, re.sub(r"(^|\s)#.*", r"\1", line)):
                return number, cause
    return None


def slip_in(node: Node, is_json: bool) -> Slip | None:
    """What is wrong with a node that parses."""
    if isinstance(node, ScalarNode):
        odd = not node.style and not node.value.isascii() and _MISPLACED_SPACE.search(node.value)
        return (node, _ODD_SPACE_CAUSE) if odd else None
    if isinstance(node, SequenceNode) and node.flow_style:
        return _in_list(node.value, is_json)
    if isinstance(node, MappingNode) and node.flow_style:
        return _in_mapping(node, is_json)
    return None


def _in_mapping(node: MappingNode, is_json: bool) -> Slip | None:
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


def _in_list(items: list[Node], is_json: bool) -> Slip | None:
    """`[0,1,2]` is three numbers; `[0,9, 0,99]`, `[0,05]` and `[1,5e-3]` hold decimal commas."""
    pairs = list(pairwise(items))
    tight = [_touch(*pair) for pair in pairs]
    # Whoever puts a space after some commas, and never two bare ones in a row, means them apart.
    spaced = not all(tight) and all(len(list(run)) == 1 for bare, run in groupby(tight) if bare)
    for left, right in pairs:
        if _could_be_one_number(left, right):
            exponent = not right.value.isdecimal() and not is_json
            if spaced or exponent or re.match(r"0\d", right.value):
                fault = comma_fault(f"{left.value},{right.value}")
                return left, f"{fault}, or a space after it if these are two numbers"
    return None


def _could_be_one_number(left: Node, right: Node) -> bool:
    if not (_is_plain(left) and _is_plain(right) and _touch(left, right)):
        return False
    return bool(_WHOLE.fullmatch(left.value) and _FRACTION.fullmatch(right.value))


def _touch(left: Node, right: Node) -> bool:
    """Whether a comma alone stands between them."""
    return bool(right.start_mark.index == left.end_mark.index + 1)


def _is_plain(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style
