"""Timings of work that is waited for call by call."""

import math
from collections.abc import Sequence

from optlab.schema.result import Timing

_MOST_BLOCKS = 100


def timing_of(
    timed: Sequence[float], untimed: Sequence[float], samples: int, tokens: float | None = None
) -> Timing:
    """From the seconds of each call. Neighbours are joined into blocks, to keep results small."""
    size = math.ceil(len(timed) / _MOST_BLOCKS)
    blocks = [timed[start : start + size] for start in range(0, len(timed), size)]
    return Timing(
        step_seconds=sum(timed) / len(timed),
        samples_per_step=samples,
        tokens_per_step=tokens,
        blocks=[(len(block), sum(block)) for block in blocks],
        untimed_steps=len(untimed),
        untimed_seconds=sum(untimed),
    )
