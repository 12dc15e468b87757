"""Cutting records to the context, and a summary of what that did to a data set."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


def kept_of_prompt(prompt: Any, completion: Any, context: int) -> Any:
    """A long pair loses its start and its end. Neither part is cut below half of the context."""
    room = context + 1
    return np.minimum(prompt, np.maximum(room - completion, room // 2))


@dataclass(frozen=True)
class Summary:
    name: str
    context: int
    records: int
    cut: int
    longest: int
    """The tokens of the longest record, before it was cut."""
    tokens: int
    loss_tokens: int | None
    """How many of `tokens` count towards the loss. None for a classifier."""
    dropped: int = 0
    """Records in which no token counts."""

    def __str__(self) -> str:
        words = (
            f"{Path(self.name).name}: {self.cut:,} of {self.records:,} records were cut at a "
            f"context of {self.context:,}; the longest has {self.longest:,} tokens."
        )
        if self.dropped:
            words += f" {self.dropped:,} had no token that counts, and were left out."
        if self.loss_tokens is not None:
            words += f" {self.loss_tokens:,} of {self.tokens:,} tokens count towards the loss."
        return words
