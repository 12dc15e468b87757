"""Reading text and JSON Lines piece by piece, so that a file need not fit in memory."""

import codecs
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TextIO

from optlab.data import known
from optlab.data.source import Source
from optlab.errors import InputError
from optlab.files import NOT_TEXT

_PIECE_CHARACTERS = 1 << 22
_REMEDY = """Write one object on each line, like {"text": "..."}. From an array: jq -c '.[]'"""


@dataclass(frozen=True)
class Fields:
    """The keys to read from each record of a JSON Lines file."""

    text: str = "text"
    prompt: str = "prompt"
    completion: str = "completion"


def pieces(source: Source) -> Iterator[str]:
    """The text in chunks of whole lines, without a byte-order mark and with Unix line ends."""
    if not source.paths:
        yield known.python_manual()
        return
    with _opened(source) as file:
        line = 1
        while piece := file.read(_PIECE_CHARACTERS) + file.readline(_PIECE_CHARACTERS):
            _refuse_nul(piece, source, line)
            line += piece.count("\n")
            yield piece


def holds_pairs(source: Source, fields: Fields) -> bool:
    """Whether the records are prompts with completions. The first record decides."""
    if source.format != "jsonl":
        return False
    for line, record in _objects(source):
        if fields.prompt in record and fields.completion in record:
            # An explicitly named text field takes priority.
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
    """Each record's line number, and its values for these keys."""
    for line, record in _objects(source):
        texts = []
        for key in keys:
            if key not in record:
                raise InputError(f"{source.name}:{line}: has no '{key}', only {list(record)}")
            if not isinstance(record[key], str):
                found = json.dumps(record[key])[:40]
                raise InputError(f"{source.name}:{line}: '{key}' must be text, not {found}")
            try:
                record[key].encode()
            except UnicodeEncodeError as error:  # JSON can escape half of a surrogate pair
                raise InputError(f"{source.name}:{line}: '{key}': {error.reason}") from None
            texts.append(record[key])
        yield line, texts


def _objects(source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    with _opened(source) as file:
        for line, text in enumerate(file, 1):
            text = text.removeprefix("\ufeff")  # concatenated files keep their byte-order marks
            if not text.strip():
                continue
            _refuse_nul(text, source, line)
            try:
                record = _DECODER.decode(text)
            except _DuplicateKeyError as error:
                raise InputError(f"{source.name}:{line}: '{error}' is set twice") from None
            except (ValueError, RecursionError) as error:
                cause = f"is not JSON ({getattr(error, 'msg', error)}). {_REMEDY}"
                raise InputError(f"{source.name}:{line}: {cause}") from None
            if not isinstance(record, dict):
                raise InputError(f"{source.name}:{line}: must be an object. {_REMEDY}")
            yield line, record


class _DuplicateKeyError(Exception):
    pass


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise _DuplicateKeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return record


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_unique)


@contextmanager
def _opened(source: Source) -> Iterator[TextIO]:
    path = source.paths[0]
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError:
        line = 1  # the error has only an offset into a buffer, so decode again line by line
        with path.open("rb") as raw, suppress(UnicodeError):
            for text in codecs.iterdecode(raw, encoding):
                line += text.count("\n")
        raise InputError(f"{source.name}:{line}: {NOT_TEXT}") from None


def _refuse_nul(text: str, source: Source, first_line: int) -> None:
    """Binary files can be valid UTF-8."""
    if (place := text.find("\0")) >= 0:
        line = first_line + text.count("\n", 0, place)
        raise InputError(f"{source.name}:{line}: {NOT_TEXT} It has a NUL character.")
