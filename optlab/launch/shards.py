"""Splitting a suite's trials into shards, for schedulers other than Slurm."""

import re
from dataclasses import dataclass
from typing import Self

from optlab.errors import InputError
from optlab.schema.trial import Trial

ShardKey = tuple[tuple[str, ...], int]


def place_of(trial: Trial) -> ShardKey:
    """Unlike a trial's id, this does not change with a library's version or a tuned setting."""
    return trial.cell.slot, trial.seed


@dataclass(frozen=True)
class Shard:
    index: int
    """Counted from 1."""
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(text))
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise InputError(
                f"--shard: must be i/n with i from 1 to n, such as 1/4 to 4/4, not '{text}'"
            )
        return cls(int(match[1]), int(match[2]))

    def places(self, trials: list[Trial]) -> frozenset[ShardKey]:
        """This shard's share of the suite's trials.

        Trials are ordered by seed and a shard takes a contiguous range, so that cells are compared
        on the same machine. Round-robin could put each cell on a different one.
        """
        return frozenset(
            place_of(trial)
            for position, trial in enumerate(trials)
            if position * self.count // len(trials) == self.index - 1
        )
