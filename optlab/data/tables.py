"""Reading records from JSON Lines, a JSON array, CSV or Parquet, in bounded memory."""

import ast
import codecs
import csv
import io
import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any, TextIO

from optlab.data.source import Source
from optlab.errors import InputError
from optlab.files import NOT_TEXT

FORMATS = ("jsonl", "csv", "parquet")
LARGE_BYTES = 1 << 24
"""From this size on, reading a file shows a progress bar."""
_BLOCK_CHARACTERS = 1 << 16
_LONGEST_RECORD = 1 << 26
_REMEDY = """Write one object on each line, like {"text": "..."}, or one array of objects."""
_BLANKS = re.compile(r"\s*")
_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")

Record = dict[str, Any]
Rows = Iterator[tuple[int, Record]]


def rows(source: Source, keys: Iterable[str] = ()) -> Rows:
    """Each record with the line that it starts on; in Parquet, with its row.

    Columns are named in lower case, or as `keys` spells them.
    """
    if source.format == "parquet":
        yield from _parquet(source, keys)
        return
    with opened(source) as file:
        if source.format == "csv":
            yield from _csv(source, file, keys)
            return
        while (start := file.read(1)).isspace():
            pass
        file.seek(0)
        yield from (_json_array if start == "[" else _json_lines)(source, file)


def first_row(source: Source, keys: Iterable[str] = ()) -> tuple[int, Record]:
    for row in rows(source, keys):
        return row
    raise InputError(f"{source.name}: is empty")


def text_of(record: Record, key: str, place: str) -> str:
    """A record's value, which must be text. `place` is its file and line."""
    if key not in record:
        raise InputError(f"{place}: has no '{key}', only {list(record)}")
    if not isinstance(value := record[key], str):
        found = json.dumps(value, default=repr)[:40]
        raise InputError(f"{place}: '{key}' must be text, not {found}")
    try:
        value.encode()
    except UnicodeEncodeError as error:  # JSON can escape half of a surrogate pair
        raise InputError(f"{place}: '{key}': {error.reason}") from None
    return value


def progress_options(name: str, shown: bool) -> dict[str, Any]:
    """Arguments for rich's progress bars, which appear on a terminal only."""
    from rich.console import Console
    from rich.markup import escape

    return {
        "description": f"Preparing {escape(name.rpartition('/')[2])}",
        "console": Console(stderr=True),
        "transient": True,
        "disable": not (shown and sys.stderr.isatty()),
    }


@contextmanager
def opened(source: Source) -> Iterator[TextIO]:
    """The file as text, without a byte-order mark and with Unix line ends."""
    path = source.paths[0]
    try:
        with ExitStack() as stack:
            raw = stack.enter_context(path.open("rb"))
            encoding = json.detect_encoding(raw.peek(4)[:4])
            watched: Any = raw
            if (size := path.stat().st_size) >= LARGE_BYTES:
                from rich.progress import wrap_file

                bar = wrap_file(raw, size, **progress_options(source.name, shown=True))
                watched = stack.enter_context(bar)
            yield stack.enter_context(io.TextIOWrapper(watched, encoding))
    except UnicodeError:
        line = 1  # the error has only an offset into a buffer, so decode again line by line
        with path.open("rb") as raw, suppress(UnicodeError):
            for text in codecs.iterdecode(raw, encoding):
                line += text.count("\n")
        raise InputError(f"{source.name}:{line}: {NOT_TEXT}") from None


def refuse_nul(text: str, source: Source, first_line: int) -> None:
    """Binary files can be valid UTF-8."""
    if (place := text.find("\0")) >= 0:
        line = first_line + text.count("\n", 0, place)
        raise InputError(f"{source.name}:{line}: {NOT_TEXT} It has a NUL character.")


class _DuplicateKeyError(Exception):
    pass


def _unique(pairs: list[tuple[str, Any]]) -> Record:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise _DuplicateKeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return record


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_unique)
_JSON_ERRORS = (ValueError, RecursionError, _DuplicateKeyError)


def _json_fault(source: Source, line: int, error: Exception | str) -> InputError:
    if isinstance(error, _DuplicateKeyError):
        return InputError(f"{source.name}:{line}: '{error}' is set twice")
    cause = getattr(error, "msg", error)
    return InputError(f"{source.name}:{line}: is not JSON ({cause}). {_REMEDY}")


def _object(source: Source, line: int, value: Any) -> tuple[int, Record]:
    if not isinstance(value, dict):
        raise InputError(f"{source.name}:{line}: must be an object. {_REMEDY}")
    return line, value


def _json_lines(source: Source, file: TextIO) -> Rows:
    for line, text in enumerate(file, 1):
        text = text.removeprefix("\ufeff")  # concatenated files keep their byte-order marks
        if not text.strip():
            continue
        refuse_nul(text, source, line)
        try:
            value = _DECODER.decode(text)
        except _JSON_ERRORS as error:
            raise _json_fault(source, line, error) from None
        yield _object(source, line, value)


def _json_array(source: Source, file: TextIO) -> Rows:
    text, at, line = "", 0, 1

    def read_more() -> bool:
        nonlocal text, at
        left = len(text) - at
        more = file.read(max(_BLOCK_CHARACTERS, left)) if left < _LONGEST_RECORD else ""
        if more:
            text, at = text[at:] + more, 0
        return bool(more)

    def advance(to: int) -> None:
        nonlocal at, line
        line, at = line + text.count("\n", at, to), to

    def next_character() -> str:
        while True:
            advance(_BLANKS.match(text, at).end())  # type: ignore[union-attr]
            if at < len(text) or not read_more():
                return text[at : at + 1]

    def next_value() -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(text, at)
            except json.JSONDecodeError as error:
                if not read_more():  # so it is not that the block ends inside the record
                    raise _json_fault(
                        source, line + text.count("\n", at, error.pos), error
                    ) from None
            except _JSON_ERRORS as error:
                raise _json_fault(source, line, error) from None

    separator = "["
    while (found := next_character()) == separator:
        advance(at + 1)
        if (found := next_character()) == "]":
            break
        value, end = next_value()
        yield _object(source, line, value)
        advance(end)
        separator = ","
    advance(at + (found == "]"))
    if found != "]" or next_character():
        raise _json_fault(source, line, "Extra data" if found == "]" else "Expecting ',' or ']'")


def _column_names(header: list[str], keys: Iterable[str], place: str) -> list[str]:
    spellings = {key.lower(): key for key in keys}
    written = [name.strip() for name in header]
    folded = Counter(name.lower() for name in written)
    names = [spellings.get(x.lower(), x.lower()) if folded[x.lower()] == 1 else x for x in written]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(f"{place}: the header has '{name}' twice")
    return names


def _csv(source: Source, file: TextIO, keys: Iterable[str]) -> Rows:
    """The separator is that of the header, or of the `sep=` line that Excel understands."""
    skipped, delimiter = 0, ""
    for first in file:
        if declared := re.fullmatch(r"sep=(.)\n?", first):
            delimiter = declared[1]
        elif first.strip(' ,;\t"\n'):
            break
        skipped += 1
    else:
        return
    if not delimiter:
        # A header of one column has none, and then the suffix decides.
        delimiter = max(
            "\t,;|" if source.name.lower().endswith(".tsv") else ",;\t|", key=first.count
        )
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_RECORD))
    spaced = f"{delimiter} " in first
    reader = csv.reader(
        chain([first], file), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    line = skipped + 1
    try:
        names = _column_names(next(reader), keys, f"{source.name}:{line}")
        needed = max((at + 1 for at, name in enumerate(names) if name), default=0)
        line = skipped + reader.line_num + 1
        for cells in reader:
            if (joined := "".join(cells)).strip():
                refuse_nul(joined, source, line)
                if len(cells) < needed or any(cells[len(names) :]):
                    raise InputError(
                        f"{source.name}:{line}: has {len(cells)} cells, and the header on line "
                        f"{skipped + 1} has {needed}. Quote text that holds a separator."
                    )
                yield line, {key: _cell(x) for key, x in zip(names, cells, strict=False) if key}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{source.name}:{line}: is not CSV ({error}). Close each quote, and double inner ones."
        ) from None


def _cell(text: str) -> Any:
    """A chat in a cell is a list, written as JSON or, by pandas, as Python."""
    for parse in (json.loads, ast.literal_eval) if _CHAT.match(text) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text


def _parquet(source: Source, keys: Iterable[str]) -> Rows:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile
    from rich.progress import track

    path = source.paths[0]
    try:
        with ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = _column_names(file.schema_arrow.names, keys, source.name)
            batches = (batch.rename_columns(names) for batch in file.iter_batches(256))
            records = chain.from_iterable(batch.to_pylist() for batch in batches)
            bar = progress_options(source.name, shown=path.stat().st_size >= LARGE_BYTES)
            yield from enumerate(track(records, total=file.metadata.num_rows, **bar), 1)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{source.name}: is not a readable Parquet file: {error}") from None


def header_words(source: Source) -> set[str]:
    """The cells of a CSV file's first lines in lower case, with any separator and no checks."""
    with opened(source) as file:
        lines = [line for line in file.read(_BLOCK_CHARACTERS).split("\n") if line.strip(",; \t")]
    return {cell.strip(' "') for line in lines[:4] for cell in re.split("[,;\t|]", line.lower())}
