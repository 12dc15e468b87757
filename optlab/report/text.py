"""Keeping users' text as text, wherever it is shown."""

import re

# Control characters, halves of surrogate pairs, and marks that break or reverse a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|:(?=//)|@")


def visible(text: str) -> str:
    """One line, on which a terminal escape shows as its code and does nothing."""
    if text.isprintable():
        return text
    line = re.sub(r"\s*\n\s*", " ", text)
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), line)


def for_markdown(text: str) -> str:
    escaped = _MARKDOWN.sub(lambda found: "\\" + found[0], visible(text).strip())
    return re.sub(r"^(\d+)([.)])(?= )", r"\1\\\2", escaped)


def for_spreadsheet(text: str) -> str:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    shown = visible(text)
    return f"'{shown}" if shown.lstrip().startswith(("=", "+", "-", "@")) else shown
