"""Turning text into token ids."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import numpy as np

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

    def encode(self, text: str, *, prompt: bool = False) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)


class Pretrained:
    """A Hugging Face tokenizer. Loading it imports torch."""

    def __init__(self, name: str, folder: Path, *, trust_remote_code: bool) -> None:
        from transformers import AutoTokenizer

        try:
            self._inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise InputError(f"{name}: its tokenizer cannot be loaded: {error}") from None
        self.vocab = max(self._inner.get_vocab().values(), default=-1) + 1
        ends = [self._inner.eos_token_id, self._inner.sep_token_id, *self.encode("\n")[-1:], 0]
        self.end = int(next(token for token in ends if token is not None))

    def encode(self, text: str, *, prompt: bool = False) -> np.ndarray:
        ids = self._inner(text, add_special_tokens=prompt, verbose=False)["input_ids"]
        return np.asarray(ids, np.int64)
