"""Samples for a masked language model (Devlin et al., arXiv 1810.04805)."""

import numpy as np

from optlab.data.corpus import TokenSplit
from optlab.data.tokenizers import Pretrained
from optlab.errors import InputError
from optlab.workloads.text import IGNORED, Windows


class MaskedWindows(Windows):
    """`(inputs, targets)` for windows of text between the tokenizer's special tokens.

    Of the tokens to predict, 80% become the mask token, 10% a random one, and 10% stay. The choice
    depends on the window alone, so every trial and every evaluation sees the same.
    """

    def __init__(
        self, part: TokenSplit, context: int, tokenizer: Pretrained, share: float, *, overlap: bool
    ) -> None:
        inner = tokenizer.inner
        if inner.mask_token_id is None:
            raise InputError(f"{tokenizer.name}: has no mask token, which task: masked needs")
        self.mask, self.special, self.share = inner.mask_token_id, inner.all_special_ids, share
        self.vocab = inner.vocab_size
        framed = tokenizer.encode(inner.mask_token, prompt=True)
        at = framed.tolist().index(self.mask)
        self.before, self.after = framed[:at], framed[at + 1 :]
        if (inside := context - len(framed) + 1) < 1:
            raise InputError(f"context is {context}, which the special tokens fill. Raise it.")
        super().__init__(part, inside, stride=1 if overlap else inside, shift=0)

    def fetch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        windows = super().fetch(indices)[0]
        inputs = np.stack([np.concatenate([self.before, row, self.after]) for row in windows])
        targets = np.full_like(inputs, IGNORED)
        for index, row, wanted in zip(indices, inputs, targets, strict=True):
            generator = np.random.default_rng(int(index))
            chance, fate = generator.random((2, len(row)))
            chance[np.isin(row, self.special)] = 1
            chosen = chance < self.share
            chosen[chance.argmin()] = True  # a batch with no target has no loss
            wanted[chosen] = row[chosen]
            others = np.where(fate < 0.8, self.mask, generator.integers(self.vocab, size=len(row)))
            row[:] = np.where(chosen & (fate < 0.9), others, row)
        return inputs, targets
