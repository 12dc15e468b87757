"""Reading text and JSON Lines piece by piece, so that a file need not fit in memory."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, TextIO

from optlab.data import known
from optlab.data.source import Source
from optlab.errors import InputError
from optlab.files import encoding_of

_PIECE_CHARACTERS = 1 << 22
_REMEDY = 'Write one object on each line, like {"text": "..."}.'
_ARRAY = f"must be an object, not an array. {_REMEDY} From an array: jq -c '.[]'"
_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zX")
"""The first bytes of gzip, zip, Zstandard and xz."""


@dataclass(frozen=True)
class Fields:
    """The keys to read from each record of a JSON Lines file."""

    text: str = "text"
    prompt: str = "prompt"
    completion: str = "completion"


def pieces(source: Source) -> Iterator[str]:
    """A text without its byte-order mark and with Unix line ends, cut at the ends of lines."""
    if not source.paths:
        yield known.python_manual()
        return
    with _opened(source) as file:
        line = 1
        while piece := file.read(_PIECE_CHARACTERS) + file.readline(_PIECE_CHARACTERS):
            _require_text(piece, source, line)
            line += piece.count("\n")
            yield piece


def holds_pairs(source: Source, fields: Fields) -> bool:
    """Whether the records are prompts with completions. The first record decides."""
    if source.format != "jsonl":
        return False
    for line, record in _objects(source):
        if fields.prompt in record and fields.completion in record:
            # Whoever names a text field wants that one.
            return fields.text == Fields.text
        if fields.text in record:
            return False
        raise InputError(
            f"{source.name}:{line}: has neither '{fields.text}' nor '{fields.prompt}' and "
            f"'{fields.completion}'. Its keys are {list(record)}. "
            "Set field, or prompt_field and completion_field."
        )
    raise InputError(f"{source.name}: is empty")


def records(source: Source, keys: tuple[str, ...]) -> Iterator[tuple[int, list[str]]]:
    """The line and the texts under these keys, of each record."""
    for line, record in _objects(source):
        texts = []
        for key in keys:
            if key not in record:
                raise InputError(f"{source.name}:{line}: has no '{key}', only {list(record)}")
            if not isinstance(record[key], str):
                found = json.dumps(record[key])[:40]
                raise InputError(f"{source.name}:{line}: '{key}' must be text, not {found}")
            if not _encodes(record[key]):
                raise InputError(f"{source.name}:{line}: '{key}' holds half of a surrogate pair")
            texts.append(record[key])
        yield line, texts


def _objects(source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    with _opened(source) as file:
        for line, text in zip(count(1), file):
            text = text.removeprefix("\ufeff")  # files that were joined keep their marks
            if not text.strip():
                continue
            _require_text(text, source, line)
            try:
                record = _DECODER.decode(text)
            except _DuplicateKeyError as error:
                raise InputError(f"{source.name}:{line}: '{error}' is set twice") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{source.name}:{line}: {_json_fault(text, error)}") from None
            if not isinstance(record, dict):
                cause = _ARRAY if isinstance(record, list) else f"must be an object. {_REMEDY}"
                raise InputError(f"{source.name}:{line}: {cause}")
            yield line, record


class _DuplicateKeyError(Exception):
    pass


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise _DuplicateKeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return record


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_unique)


def _json_fault(text: str, error: Exception) -> str:
    text = text.strip()
    if text.startswith("["):
        return _ARRAY
    if text.startswith(("```", "#", "//")):
        cause = "it is a Markdown fence" if text[0] == "`" else "it is a comment"
    elif re.search(r",\s*[]}]*$", text[-100:]):
        cause = "a comma has nothing after it"
    else:
        cause = str(getattr(error, "msg", error))
    return f"is not JSON ({cause}). {_REMEDY}"


@contextmanager
def _opened(source: Source) -> Iterator[TextIO]:
    path = source.paths[0]
    with path.open("rb") as raw:
        head = raw.read(4)
    if head.startswith(_PACKED):
        raise InputError(f"{path}: is compressed. Unpack it first.")
    encoding = encoding_of(head)
    # Undecodable bytes become lone surrogates, whose place in the text then gives their line.
    errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
    try:
        with path.open(encoding=encoding, errors=errors) as file:
            yield file
    except UnicodeError:
        raise InputError(f"{path}: is not valid {encoding} text. Save it as UTF-8.") from None


def _encodes(text: str) -> bool:
    return _first_surrogate(text) is None


def _first_surrogate(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _require_text(text: str, source: Source, first_line: int) -> None:
    place = _first_surrogate(text)
    cause = "is not UTF-8 or UTF-16 text. Save it as UTF-8."
    if place is None and "\0" in text:
        place, cause = text.index("\0"), f"{cause} It has a NUL character."
    if place is not None:
        line = first_line + text.count("\n", 0, place)
        raise InputError(f"{source.name}:{line}: {cause}")
