"""Escaping users' text for terminals, Markdown, charts and spreadsheets."""

import re

# Control characters, halves of surrogate pairs, and marks that break or reverse a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|:(?=//)|@")
_INHERITED = re.compile(
    r"constructor|to(Locale)?String|valueOf|hasOwnProperty|isPrototypeOf|propertyIsEnumerable"
    r"|__\w+__"
)


def visible(text: str) -> str:
    """The text on one line, with control characters and terminal escapes shown as codes."""
    if text.isprintable():
        return text
    line = re.sub(r"\s*\n\s*", " ", text)
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), line)


def for_markdown(text: str) -> str:
    escaped = _MARKDOWN.sub(lambda found: "\\" + found[0], visible(text).strip())
    return re.sub(r"^(\d+)([.)])(?= )", r"\1\\\2", escaped)


def for_chart(text: str) -> str:
    """Vega uses labels as object keys, and fails on built-in names such as `constructor`."""
    shown = visible(text)
    return f"{shown}\u200b" if _INHERITED.fullmatch(shown) else shown


def for_spreadsheet(text: str) -> str:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    shown = visible(text)
    return f"'{shown}" if shown.lstrip().startswith(("=", "+", "-", "@")) else shown
