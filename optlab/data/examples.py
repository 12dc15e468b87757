"""Records that are tokenized one by one and kept apart: chats, pairs and labelled texts."""

import re
import shutil
import struct
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from unicodedata import normalize

import numpy as np

from optlab.data import chats, hub, tables, tokenizers
from optlab.data.cache import Facts, FileArray, prepared
from optlab.data.images import held_out
from optlab.data.summary import Summary, kept_of_prompt
from optlab.data.task import Inputs
from optlab.errors import InputError
from optlab.files import read_text

_LEAST_KEPT = 0.1
"""A run is refused if cutting leaves a smaller share of the tokens that should count."""
_MOST_CLASSES = 100_000


class Encoded(NamedTuple):
    ids: np.ndarray
    marks: np.ndarray
    """The tokens that count towards the loss; for a classifier, those of the second text."""
    length: int
    targets: int
    """Both before it was cut."""
    label: int = 0


@dataclass(frozen=True)
class ExampleSplit:
    tokens: FileArray
    """Every record's ids in a row. A marked one is stored as its complement, which is negative."""
    index: FileArray
    """For each record: its start, its length and its label's place in `Examples.classes`."""
    rows: np.ndarray


@dataclass(frozen=True)
class Examples:
    train: ExampleSplit
    val: ExampleSplit
    largest_id: int
    classes: list[str]
    """In the order in which they first occur."""
    pad: int
    summary: Summary


def load(inputs: Inputs, tokenizer: str | hub.Snapshot) -> Examples:
    """The records, tokenized and cut to `context` once, and kept in the cache."""
    options, name = inputs.options, inputs.sources[0].name
    if tokenizer == "char" or (inputs.templated and tokenizer == "byte"):
        raise InputError(
            f"tokenizer: {tokenizer} cannot read {inputs.form} by record. Use the model's own."
        )
    files = tokenizer if isinstance(tokenizer, str) else tokenizer.files_digest
    settings = [
        inputs.form,
        inputs.keys,
        inputs.templated,
        options["context"],
        options.get("loss_on"),
    ]
    key = ["examples", [s.digest for s in inputs.sources], settings, files, _template(inputs)]
    path, facts = prepared(key, lambda out: _Writer(inputs, tokenizer).write(out))
    summary = _summary(inputs, Counter(facts["counts"]), facts["longest"])
    parts, last = [], FileArray(path, "u1", (0,))
    for source, (tokens, records) in zip(inputs.sources, facts["sizes"], strict=True):
        if records < (2 if len(inputs.sources) == 1 else 1):
            raise InputError(f"{source.name}: has too few records to learn from ({records})")
        stream = last.followed_by("<i4", (tokens,))
        last = stream.followed_by("<i8", (records, 3))
        parts.append(ExampleSplit(stream, last, np.arange(records)))
    if inputs.form == "labelled texts" and len(facts["classes"]) < 2:
        raise InputError(f"{name}: every text has the same label. Give two classes.")
    if len(parts) == 1:
        held = held_out(len(last), one_in=5 if inputs.form == "labelled texts" else 10)
        parts = [ExampleSplit(stream, last, np.flatnonzero(rows)) for rows in (~held, held)]
    return Examples(parts[0], parts[1], facts["largest"], facts["classes"], facts["pad"], summary)


def _template(inputs: Inputs) -> str | None:
    name = inputs.options.get("template", "tokenizer")
    return chats.TEMPLATES[name] if name in chats.TEMPLATES else read_text(Path(name))


def _summary(inputs: Inputs, counts: Counter[str], longest: int) -> Summary:
    name, context = inputs.sources[0].name, inputs.options["context"]
    classifies = inputs.form == "labelled texts"
    summary = Summary(
        name,
        context,
        records=counts["records"],
        cut=counts["cut"],
        longest=longest,
        tokens=counts["tokens"],
        loss_tokens=None if classifies else counts["kept"],
        dropped=counts["dropped"],
    )
    if not classifies and not counts["targets"]:
        raise InputError(f"{name}: no record has an assistant's turn, so no token would count")
    if not classifies and counts["kept"] < _LEAST_KEPT * counts["targets"]:
        raise InputError(
            f"{name}: context is {context}, which cuts {counts['cut']:,} of {counts['records']:,} "
            f"records, leaving {counts['kept']:,} of the {counts['targets']:,} tokens that should "
            f"count towards the loss. Raise context: the longest record has {longest:,} tokens."
        )
    return summary


class _Writer:
    """Writes each source's tokens and then its index, holding one record in memory at a time."""

    def __init__(self, inputs: Inputs, tokenizer: str | hub.Snapshot) -> None:
        self.inputs, self.context = inputs, inputs.options["context"]
        trusted = inputs.options["trust_remote_code"]
        self.tokenizer = tokenizers.load(tokenizer, trust_remote_code=trusted)
        self.counts: Counter[str] = Counter()
        self.classes: dict[str, int] = {}
        self.spellings: dict[str, str] = {}
        self.longest = self.largest = 0
        self.encode: Callable[[tables.Record, str], Encoded] = self._pair
        if inputs.form == "labelled texts":
            self.encode = self._labelled
        elif inputs.templated:
            assert isinstance(self.tokenizer, tokenizers.Pretrained)
            name, inner = self.tokenizer.name, self.tokenizer.inner
            self.template, self.encode = chats.Template(name, inner, _template(inputs)), self._chat

    def write(self, path: Path) -> Facts:
        with path.open("wb") as file:
            sizes = [self._append(at, file) for at in range(len(self.inputs.sources))]
        return {
            "sizes": sizes,
            "counts": self.counts,
            "classes": list(self.classes),
            "longest": self.longest,
            "largest": self.largest,
            "pad": self.tokenizer.pad,
        }

    def _append(self, at: int, file: BinaryIO) -> tuple[int, int]:
        tokens = records = 0
        with tempfile.TemporaryFile(dir=Path(file.name).parent) as index:
            for each in self._records(at):
                file.write(np.where(each.marks, ~each.ids, each.ids).astype("<i4").tobytes())
                index.write(struct.pack("<3q", tokens, len(each.ids), each.label))
                tokens, records = tokens + len(each.ids), records + 1
            index.seek(0)
            shutil.copyfileobj(index, file)
        return tokens, records

    def _records(self, at: int) -> Iterator[Encoded]:
        source, known = self.inputs.sources[at], len(self.classes)
        classifies, line = self.inputs.form == "labelled texts", 0
        for line, record in tables.rows(source, self.inputs.keys):
            each = self.encode(record, f"{source.name}:{line}")
            if at and len(self.classes) > known:
                label = next(reversed(self.classes))
                raise InputError(f"{source.name}:{line}: no training text has the label '{label}'")
            kept = int(each.marks[1:].sum())
            self.longest = max(self.longest, each.length)
            self.counts.update(
                records=1, cut=int(each.length > len(each.ids)), targets=each.targets
            )
            if not classifies and not kept:
                self.counts["dropped"] += 1
                continue
            self.counts.update(tokens=len(each.ids), kept=kept)
            self.largest = max(self.largest, int(each.ids.max()))
            yield each
        if not line:
            raise InputError(f"{source.name}: is empty")
        if classifies and not at and len(self.classes) > max(self.counts["records"] * 0.9, 20):
            raise self._too_many_classes(source.name)

    def _scored(self, ids: np.ndarray, counts: np.ndarray, kept: slice) -> Encoded:
        if self.inputs.options.get("loss_on") == "all":
            counts = np.ones_like(counts)
        return Encoded(ids[kept], counts[kept], len(ids), int(counts[1:].sum()))

    def _chat(self, record: tables.Record, place: str) -> Encoded:
        readers: dict[str, Any] = {
            "messages": chats.from_messages,
            "pairs": chats.from_pair,
            "alpaca": chats.from_alpaca,
        }
        chat = readers[self.inputs.form](record, *self.inputs.keys, place)
        return self._scored(*self.template.encode(chat, place), slice(self.context))

    def _pair(self, record: tables.Record, place: str) -> Encoded:
        """The same tokens as a corpus of pairs has, cut in the same way."""
        first, second = (tables.text_of(record, key, place) for key in self.inputs.keys)
        if not len(prompt := self.tokenizer.encode(first, prompt=True)):
            raise InputError(f"{place}: '{self.inputs.keys[0]}' is empty")
        ids = np.concatenate([prompt, self.tokenizer.encode(second), [self.tokenizer.end]])
        start = len(prompt) - kept_of_prompt(len(prompt), len(ids) - len(prompt), self.context)
        kept = slice(start, start + self.context + 1)
        return self._scored(ids.astype(np.int64), np.arange(len(ids)) >= len(prompt), kept)

    def _labelled(self, record: tables.Record, place: str) -> Encoded:
        key, *fields = self.inputs.keys
        texts = [tables.text_of(record, field, place) for field in fields]
        name = _label(record, key, place)
        # Single letters may well be classes in both cases.
        plain = normalize("NFKC", name).casefold().rstrip(".") if len(name) > 1 else name
        if (earlier := self.spellings.setdefault(plain, name)) != name:
            raise InputError(
                f"{place}: the label '{name}' looks like the earlier '{earlier}'. Spell them "
                "alike, or rename one."
            )
        label = self.classes.setdefault(name, len(self.classes))
        if len(self.classes) > _MOST_CLASSES:
            raise self._too_many_classes(place)
        ids, second, length = self.tokenizer.encode_input(texts, self.context)
        if not len(ids):
            raise InputError(f"{place}: '{fields[0]}' is empty")
        return Encoded(ids, second, length, 0, label)

    def _too_many_classes(self, place: str) -> InputError:
        return InputError(
            f"{place}: '{self.inputs.keys[0]}' has {len(self.classes):,} different values, so they "
            "are not classes. Set label_field."
        )


def _label(record: tables.Record, key: str, place: str) -> str:
    """A class's name, which is the same whether a file writes 1, 1.0 or "1"."""
    if key not in record:
        raise InputError(f"{place}: has no '{key}', only {list(record)}. Set label_field.")
    value = record[key]
    name = "" if value is None or value != value else normalize("NFC", str(value).strip())
    if not name:
        raise InputError(f"{place}: '{key}' is empty")
    if whole := re.fullmatch(r"(-?\d+)[.,]0*", name):
        return whole[1]
    if isinstance(value, list | dict | float):
        raise InputError(f"{place}: '{key}' must be one class's name or number, not {name[:40]}")
    return name.lower() if name.lower() in ("true", "false") else name
