"""Reading texts piece by piece, so that a file need not fit in memory."""

from collections.abc import Iterator
from dataclasses import dataclass

from optlab.data import known, tables
from optlab.data.source import Source
from optlab.errors import InputError

_PIECE_CHARACTERS = 1 << 22


@dataclass(frozen=True)
class Fields:
    """The keys to read from each record of a table."""

    text: str = "text"
    prompt: str = "prompt"
    completion: str = "completion"


def pieces(source: Source) -> Iterator[str]:
    """The text in chunks of whole lines, without a byte-order mark and with Unix line ends."""
    if not source.paths:
        yield known.python_manual()
        return
    with tables.opened(source) as file:
        line = 1
        while piece := file.read(_PIECE_CHARACTERS) + file.readline(_PIECE_CHARACTERS):
            tables.refuse_nul(piece, source, line)
            line += piece.count("\n")
            yield piece


def holds_pairs(source: Source, fields: Fields) -> bool:
    """Whether the records are prompts with completions. The first record decides."""
    if source.format not in tables.FORMATS:
        return False
    line, record = tables.first_row(source, vars(fields).values())
    if fields.prompt in record and fields.completion in record:
        # An explicitly named text field takes priority.
        return fields.text == Fields.text
    if fields.text in record:
        return False
    raise InputError(
        f"{source.name}:{line}: has neither '{fields.text}' nor '{fields.prompt}' and "
        f"'{fields.completion}'. Its keys are {list(record)}. "
        "Set field, or prompt_field and completion_field. Chats need the hf workload."
    )


def records(source: Source, keys: tuple[str, ...]) -> Iterator[tuple[int, list[str]]]:
    """Each record's line number, and its values for these keys."""
    for line, record in tables.rows(source, keys):
        yield line, [tables.text_of(record, key, f"{source.name}:{line}") for key in keys]
