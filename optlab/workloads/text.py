"""Samples of text, and the workload that predicts each next token."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from optlab.data.corpus import Corpus, TokenSplit
from optlab.data.summary import Summary, kept_of_prompt
from optlab.workloads.batches import ArrayDataset, TensorTuple, collate
from optlab.workloads.workload import Workload

IGNORED = -100
"""A target that the loss leaves out: padding, or part of a prompt."""


class Windows(ArrayDataset):
    """Inputs of `context` tokens that start `stride` apart, with the targets `shift` further on."""

    def __init__(self, part: TokenSplit, context: int, *, stride: int, shift: int = 1) -> None:
        self.tokens, self.context, self.stride, self.shift = part.tokens, context, stride, shift
        self.samples_per_epoch = (len(self.tokens) - shift) // context
        """For `train.epochs`: windows overlap, and an epoch is as many tokens as the text has."""

    def __len__(self) -> int:
        return (len(self.tokens) - self.context - self.shift) // self.stride + 1

    def fetch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        rows = self.tokens.array[
            indices[:, None] * self.stride + np.arange(self.context + self.shift)
        ]
        return np.array(rows[:, : self.context], np.int64), np.array(
            rows[:, self.shift :], np.int64
        )


class Pairs(ArrayDataset):
    """Prompts with completions. Every sample is padded to `context`, so no shape ever changes."""

    def __init__(self, part: TokenSplit, context: int) -> None:
        assert part.lengths is not None
        self.tokens, self.context = part.tokens, context
        self.prompts, self.completions = np.array(part.lengths.array).T
        self.boundaries = np.cumsum(self.prompts + self.completions) - self.completions
        whole, (prompts, completions) = self.prompts + self.completions, self.kept(slice(None))
        self.summary = Summary(
            part.origin.removesuffix(":"),
            context,
            records=len(whole),
            cut=int((prompts + completions < whole).sum()),
            longest=int(whole.max(initial=0)),
            tokens=int((prompts + completions).sum()),
            loss_tokens=int(completions.sum()),
        )

    def kept(self, indices: Any) -> tuple[np.ndarray, np.ndarray]:
        """The lengths of these prompts and completions, once they are cut."""
        prompts, completions = self.prompts[indices], self.completions[indices]
        return np.minimum(prompts, self.context), np.minimum(completions, self.context)

    def __len__(self) -> int:
        return len(self.boundaries)

    def _padded_slices(self, starts: np.ndarray, lengths: np.ndarray, pad: int) -> np.ndarray:
        places = np.arange(self.context)
        inside = places < lengths[:, None]
        tokens = self.tokens.array[np.where(inside, starts[:, None] + places, 0)]
        return np.where(inside, tokens.astype(np.int64), pad)


class JoinedPairs(Pairs):
    """For a causal model: the prompt and then the completion, of which only the latter is scored.

    A pair that is too long loses the start of its prompt and the end of its completion; neither is
    cut below half of the context.
    """

    def kept(self, indices: Any) -> tuple[np.ndarray, np.ndarray]:
        prompts = kept_of_prompt(self.prompts[indices], self.completions[indices], self.context)
        return prompts, np.minimum(self.completions[indices], self.context + 1 - prompts)

    def fetch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        prompt, completion = self.kept(indices)
        lengths = prompt + completion - 1
        starts = self.boundaries[indices] - prompt
        targets = self._padded_slices(starts + 1, lengths, IGNORED)
        targets[np.arange(self.context) < prompt[:, None] - 1] = IGNORED
        # A causal model cannot see padding that comes last, so it needs no mask.
        return self._padded_slices(starts, lengths, 0), targets


class SeparatePairs(Pairs):
    """For an encoder and a decoder: the prompt, its mask and the completion, each cut to fit."""

    def fetch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        boundaries, prompt = self.boundaries[indices], self.prompts[indices]
        mask = (np.arange(self.context) < prompt[:, None]).astype(np.int64)
        targets = self._padded_slices(boundaries, self.completions[indices], IGNORED)
        return self._padded_slices(boundaries - prompt, prompt, 0), mask, targets


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over the targets that count, in fp32 whatever the model's dtype."""
    return F.cross_entropy(logits.float().flatten(0, -2), targets.flatten(), ignore_index=IGNORED)


def count_targets(batch: TensorTuple) -> int:
    return int((batch[-1] != IGNORED).sum())


def _count_unpadded(batch: TensorTuple) -> int:
    """Each sample's inputs end at its last target."""
    return int(((batch[-1] != IGNORED).flip(1).cumsum(1) > 0).sum())


def _logits(model: Any, batch: TensorTuple) -> Tensor:
    return model(batch[0])


def next_token_workload(
    model: nn.Module,
    corpus: Corpus,
    context: int,
    blocks: Sequence[nn.Module] | None,
    predict: Callable[[Any, TensorTuple], Tensor] = _logits,
) -> Workload:
    """Batches are `(inputs, targets)`, and `predict` gives the logits."""
    corpus.require(context + 1)
    if corpus.train.lengths is not None:
        train, val = (JoinedPairs(part, context) for part in (corpus.train, corpus.val))
        return token_workload(model, train, val, blocks, predict)
    windows = Windows(corpus.train, context, stride=1), Windows(corpus.val, context, stride=context)
    return replace(token_workload(model, *windows, blocks, predict), count=None, tokens=context)


def token_workload(
    model: nn.Module,
    train: ArrayDataset,
    val: ArrayDataset,
    blocks: Sequence[nn.Module] | None,
    predict: Callable[[Any, TensorTuple], Tensor],
) -> Workload:
    """A batch ends in its targets, of which some are IGNORED."""
    return Workload(
        model,
        lambda model, batch: cross_entropy(predict(model, batch), batch[-1]),
        train,
        val,
        count=count_targets,
        tokens=_count_unpadded,
        perplexity=True,
        predict=predict,
        collate=collate,
        blocks=blocks,
    )
