"""Tokenized text, split into training and validation sets."""

import inspect
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from optlab.catalog.option import Options
from optlab.data import documents, hub, token_files, tokenizers
from optlab.data.cache import Facts, FileArray, prepared
from optlab.data.documents import Fields
from optlab.data.source import TEXT_NAMES, Source, find
from optlab.errors import InputError


@dataclass(frozen=True)
class TokenSplit:
    """The tokens of one split."""

    tokens: FileArray
    origin: str
    """Where they come from, for messages."""
    lengths: FileArray | None = None
    """For prompt/completion pairs, the two lengths of each pair."""

    def split(self) -> tuple["TokenSplit", "TokenSplit"]:
        """The first 90% of the tokens or pairs, and the rest."""
        first, last = f"{self.origin}: its first 90%", f"{self.origin}: its last 10%"
        if self.lengths is None:
            head, tail = self.tokens.split(len(self.tokens) * 9 // 10)
            return TokenSplit(head, first), TokenSplit(tail, last)
        before, after = self.lengths.split(len(self.lengths) * 9 // 10)
        head, tail = self.tokens.split(int(before.array.sum()))
        return TokenSplit(head, first, before), TokenSplit(tail, last, after)


@dataclass(frozen=True)
class Corpus:
    train: TokenSplit
    val: TokenSplit
    vocab: int
    """One more than the largest id that the tokenizer gives, or that the files hold."""

    def require(self, window: int) -> None:
        """Raise unless both splits have at least one pair, or one window of tokens."""
        for part in (self.val, self.train):
            if part.lengths is not None and len(part.lengths) == 0:
                raise InputError(f"{part.origin} holds no pair. Give at least two, or val_data.")
            if part.lengths is None and len(part.tokens) < window:
                raise InputError(
                    f"{part.origin} has {len(part.tokens):,} tokens, and one sample needs "
                    f"{window:,}. Give more text, or lower context."
                )

    def padded_vocab(self, vocab: int | None) -> int:
        """The model's vocabulary: the data's, unless a larger one is asked for."""
        if vocab is not None and vocab < self.vocab:
            raise InputError(
                f"vocab is {vocab}, but the data's tokens need {self.vocab}. Raise vocab."
            )
        return vocab or self.vocab


def load(
    data: str | Source,
    val_data: str | Source | None = None,
    *,
    tokenizer: str | hub.Snapshot = "char",
    field: str | None = None,
    prompt_field: str = Fields.prompt,
    completion_field: str = Fields.completion,
    token_dtype: str = "uint16",
    trust_remote_code: bool = False,
    pairs: bool | None = None,
) -> Corpus:
    """The corpus that a workload's options name. Text is tokenized once, and kept in the cache.

    `pairs` says whether records are read as pairs, where they could be read either way.
    """
    given = [each for each in (data, val_data) if each is not None]
    sources = [each if isinstance(each, Source) else find(each, TEXT_NAMES) for each in given]
    fields = Fields(field or Fields.text, prompt_field, completion_field)
    kind = kind_of(sources, fields)
    if pairs is not None and kind != "token ids":
        kind = "pairs" if pairs else "text"
    if kind == "token ids":
        read = [token_files.read(source, dtype=token_dtype, field=field) for source in sources]
        parts = [TokenSplit(ids, f"{s.name}:") for s, (ids, _) in zip(sources, read, strict=True)]
        vocab = max(vocab for _, vocab in read)
    else:
        if isinstance(tokenizer, str) and tokenizer not in tokenizers.BUILT_IN:
            tokenizer = hub.tokenizer(tokenizer)
        job = _Tokenization(sources, fields, kind == "pairs", tokenizer, trust_remote_code)
        parts, vocab = job.parts()
    train, val = parts if val_data else replace(parts[0], origin=sources[0].name).split()
    return Corpus(train, val, vocab)


def split_options(options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a workload's options into those that `load` takes, and the rest."""
    ours = inspect.signature(load).parameters
    rest = {key: value for key, value in options.items() if key not in ours}
    return {key: value for key, value in options.items() if key in ours}, rest


def kind_of(sources: list[Source], fields: Fields) -> str:
    """What the sources hold, which must agree: text, pairs or token ids."""
    kinds = []
    for source in sources:
        if source.format == "npz":
            raise InputError(f"{source.name}: an .npz file holds images. Save tokens as .npy.")
        if source.format in token_files.FORMATS:
            kinds.append("token ids")
        else:
            kinds.append("pairs" if documents.holds_pairs(source, fields) else "text")
    if kinds[0] != kinds[-1]:
        raise InputError(
            f"{sources[0].name} holds {kinds[0]}, but {sources[-1].name} holds {kinds[-1]}. "
            "Give data and val_data in the same form."
        )
    return kinds[0]


@dataclass(frozen=True)
class _Tokenization:
    """Tokenizes sources into one cache file: each one's tokens, then its pair lengths."""

    sources: list[Source]
    fields: Fields
    pairs: bool
    tokenizer: str | hub.Snapshot
    trust_remote_code: bool

    def parts(self) -> tuple[list[TokenSplit], int]:
        tokenizer = (
            self.tokenizer if isinstance(self.tokenizer, str) else self.tokenizer.files_digest
        )
        key = ["text", [s.digest for s in self.sources], self._keys, tokenizer]
        path, facts = prepared(key, self._write)
        parts, last = [], FileArray(path, "u1", (0,))
        for source, (tokens, pairs) in zip(self.sources, facts["counts"], strict=True):
            stream = last.followed_by(facts["dtype"], (tokens,))
            last = stream.followed_by("<i8", (pairs, 2))
            parts.append(TokenSplit(stream, f"{source.name}:", last if self.pairs else None))
        return parts, facts["vocab"]

    @property
    def _keys(self) -> tuple[str, ...]:
        return (self.fields.prompt, self.fields.completion) if self.pairs else (self.fields.text,)

    def _write(self, path: Path) -> Facts:
        tokenizer = self._load_tokenizer()
        dtype = np.min_scalar_type(max(tokenizer.vocab - 1, 0)).newbyteorder("<").str
        with path.open("wb") as file:
            counts = [self._append(source, tokenizer, dtype, file) for source in self.sources]
        return {"vocab": tokenizer.vocab, "dtype": dtype, "counts": counts}

    def _load_tokenizer(self) -> tokenizers.Tokenizer:
        if self.tokenizer != "char":
            return tokenizers.load(self.tokenizer, trust_remote_code=self.trust_remote_code)
        return tokenizers.Characters(text for s in self.sources for text in self._texts(s))

    def _texts(self, source: Source) -> Iterator[str]:
        if source.format == "text":
            return documents.pieces(source)
        return ("".join(texts) + "\n" for _, texts in documents.records(source, self._keys))

    def _append(
        self, source: Source, tokenizer: tokenizers.Tokenizer, dtype: str, file: BinaryIO
    ) -> tuple[int, int]:
        total, lengths = 0, array("q")
        for ids in self._encoded(source, tokenizer):
            file.write(ids.astype(dtype).tobytes())
            total += len(ids)
            if self.pairs:
                lengths.append(len(ids))
        if not total:
            raise InputError(f"{source.name}: is empty")
        file.write(np.array(lengths, "<i8").tobytes())
        return total, len(lengths) // 2

    def _encoded(self, source: Source, tokenizer: tokenizers.Tokenizer) -> Iterator[np.ndarray]:
        """Chunks of tokens in order. For pairs, each prompt is followed by its completion."""
        if source.format == "text":
            yield from map(tokenizer.encode, documents.pieces(source))
            return
        for line, texts in documents.records(source, self._keys):
            if self.pairs:
                prompt = tokenizer.encode(texts[0], prompt=True)
                if len(prompt) == 0:
                    raise InputError(f"{source.name}:{line}: '{self.fields.prompt}' is empty")
                yield prompt
            if self.pairs or texts[0]:
                yield np.append(tokenizer.encode(texts[-1]), tokenizer.end)
