"""Turning text into token ids."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from optlab.data.hub import Snapshot
from optlab.errors import InputError

BUILT_IN = ("char", "byte")


class Tokenizer(Protocol):
    vocab: int
    end: int
    """The token that follows each record."""

    def encode(self, text: str, *, prompt: bool = False) -> np.ndarray:
        """With `prompt`, add the special tokens that a pretrained model expects."""


class Characters:
    """One token for each character that the texts hold, in the order of their code points."""

    def __init__(self, texts: Iterable[str]) -> None:
        seen = np.zeros(0x110000, bool)
        for text in texts:
            seen[_code_points(text)] = True
        self._alphabet = np.flatnonzero(seen).astype(np.uint32)
        self.vocab = len(self._alphabet)
        self.end = int(self.encode("\n")[0])

    def encode(self, text: str, *, prompt: bool = False) -> np.ndarray:
        return np.searchsorted(self._alphabet, _code_points(text))


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


class Bytes:
    """One token for each byte of UTF-8."""

    vocab = 256
    end = ord("\n")
    pad = 0

    def encode(self, text: str, *, prompt: bool = False) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def encode_input(self, texts: list[str], limit: int) -> tuple[np.ndarray, np.ndarray, int]:
        ids = self.encode("\n".join(texts)).astype(np.int64)
        return ids[:limit], np.zeros(len(ids), bool)[:limit], len(ids)


class Pretrained:
    """A Hugging Face tokenizer. Loading it imports torch."""

    def __init__(self, found: Snapshot, *, trust_remote_code: bool) -> None:
        from transformers import AutoTokenizer

        self.name = found.name
        try:
            inner = AutoTokenizer.from_pretrained(found.folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise InputError(f"{self.name}: its tokenizer cannot be loaded: {error}") from None
        self.inner, ids = inner, inner.get_vocab().values()
        # Without its vocabulary, transformers builds a tokenizer of special tokens, and no error.
        if len(set(ids) - set(inner.added_tokens_decoder)) < 2:
            files = " or ".join(inner.vocab_files_names.values())
            raise InputError(f"{self.name}: its tokenizer has no vocabulary. It needs {files}.")
        self.vocab = max(ids) + 1
        ends = [inner.eos_token_id, inner.sep_token_id, *self.encode("\n")[-1:], 0]
        self.end = int(next(token for token in ends if token is not None))
        self.pad = self.end if inner.pad_token_id is None else int(inner.pad_token_id)

    def encode(self, text: str, *, prompt: bool = False) -> np.ndarray:
        ids = self.inner(text, add_special_tokens=prompt, verbose=False)["input_ids"]
        return np.asarray(ids, np.int64)

    def encode_input(self, texts: list[str], limit: int) -> tuple[np.ndarray, np.ndarray, int]:
        """A classifier's input: its ids, which are of the second type, and its uncut length."""
        encoded = self.inner(*texts, verbose=False)
        if (length := len(encoded["input_ids"])) > limit:
            encoded = self.inner(*texts, truncation=True, max_length=limit)
        ids = np.asarray(encoded["input_ids"], np.int64)
        return ids, np.asarray(encoded.get("token_type_ids", 0 * ids)) == 1, length


def load(tokenizer: str | Snapshot, *, trust_remote_code: bool) -> Bytes | Pretrained:
    """`byte`, or a Hugging Face tokenizer."""
    if isinstance(tokenizer, str):
        return Bytes()
    return Pretrained(tokenizer, trust_remote_code=trust_remote_code)
