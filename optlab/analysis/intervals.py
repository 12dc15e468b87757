"""Paired confidence intervals, and what they allow one to say. Lower values are better."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

ALPHA = 0.05
BORROWED_DEGREES = 4
"""The most degrees of freedom that a cell takes from others, whose noise may not be its own."""

BySeed = Mapping[int | None, float]
Call = Literal["better", "worse", "tie"]


class Variance(NamedTuple):
    """An estimate of a variance."""

    variance: float
    degrees: int

    def pooled_with(self, pooled: "Variance | None") -> "Variance":
        """The larger of the two variances, with some of the pool's degrees of freedom."""
        if pooled is None or pooled.degrees <= self.degrees:
            return self
        degrees = min(pooled.degrees, self.degrees + BORROWED_DEGREES)
        return Variance(max(self.variance, pooled.variance), degrees)


@dataclass(frozen=True)
class Gap:
    """A mean difference, and half the width of its interval: None with one seed."""

    mean: float
    margin: float | None

    @property
    def bounds(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)

    def call(self, min_effect: float) -> Call | None:
        if self.margin is None:
            return None
        if abs(self.mean) <= self.margin or abs(self.mean) < min_effect:
            return "tie"
        return "better" if self.mean < 0 else "worse"


@lru_cache(maxsize=1024)
def critical_t(degrees: int, comparisons: int, sides: int = 2) -> float:
    """The multiple of a standard error that any of so many equal pairs passes with chance ALPHA."""
    from scipy.special import stdtrit  # Loads in a fraction of the time of scipy.stats.

    alpha = 1 - (1 - ALPHA) ** (1 / max(comparisons, 1))  # Šidák's correction
    return float(stdtrit(degrees, 1 - alpha / sides))


def paired_gap(
    values: BySeed,
    reference: BySeed,
    comparisons: int,
    pooled: Variance | None = None,
    sides: int = 2,
) -> Gap | None:
    """`values` minus `reference` over the seeds that both have, or None if they share none."""
    gaps = [value - reference[seed] for seed, value in values.items() if seed in reference]
    if not gaps:
        return None
    mean = math.fsum(gaps) / len(gaps)
    if len(gaps) == 1:
        return Gap(mean, None)
    spread = variance_of([gaps]).pooled_with(pooled)
    error = math.sqrt(spread.variance / len(gaps))
    return Gap(mean, critical_t(spread.degrees, comparisons, sides) * error)


def variance_of(sets: Sequence[Sequence[float]]) -> Variance:
    """The variance within sets of repeats that each have a mean of their own."""
    squares, degrees = 0.0, 0
    for values in filter(None, sets):
        mean = math.fsum(values) / len(values)
        squares += math.fsum((value - mean) ** 2 for value in values)
        degrees += len(values) - 1
    return Variance(squares / degrees if degrees else 0.0, degrees)


def pooled_variance(cells: Sequence[BySeed]) -> Variance | None:
    """The variance of a paired difference, from what neither cell nor seed explains."""
    repeated = [cell for cell in cells if len(cell) > 1]
    seeds = set.intersection(*map(set, repeated)) if repeated else set()
    if len(repeated) < 2 or len(seeds) < 2:
        return None
    table = np.array([[cell[seed] for seed in seeds] for cell in repeated])
    residuals = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()
    degrees = (len(repeated) - 1) * (len(seeds) - 1)
    return Variance(2 * float((residuals**2).sum()) / degrees, degrees)
