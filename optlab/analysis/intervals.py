"""Paired confidence intervals, and the calls that follow from them. Lower values are better."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

ALPHA = 0.05
BORROWED_DEGREES = 4
"""The most degrees of freedom that a cell takes from others, whose noise may not be its own."""
MOST_SEEDS = 50
"""The largest number of seeds that is ever suggested."""
_NOISY_CELLS = 5
_POWER_Z = 0.84
"""The normal quantile for a power of 80%."""

BySeed = Mapping[int | None, float]
GapCall = Literal["better", "worse", "same", "unclear"]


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
    seeds: int = field(default=1, compare=False)
    deviation: float = field(default=0.0, compare=False)
    """The standard deviation of one seed's difference."""
    comparisons: int = field(default=1, compare=False)
    smallest: float = field(default=0.0, compare=False)
    """The least of the seeds' differences."""

    @property
    def bounds(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)

    def call(self, min_effect: float, noise: float = 0.0) -> GapCall | None:
        """`noise` is a bias that the seeds do not show, such as a machine's drift."""
        if self.margin is None:
            return None
        size = abs(self.mean)
        if size > self.margin and size >= max(min_effect, noise):
            return "better" if self.mean < 0 else "worse"
        return "same" if size + self.margin <= min_effect else "unclear"

    def seeds_to_call(self, min_effect: float, noise: float = 0.0) -> int | None:
        """About how many seeds in all would end `unclear`, if the mean and deviation hold."""
        size = abs(self.mean)
        return self.seeds_for_margin(size if size >= max(min_effect, noise) else min_effect - size)

    def seeds_for_margin(self, margin: float) -> int | None:
        """The seeds that resolve a distance of `margin` with 80% power. None past MOST_SEEDS."""

        def suffice(seeds: int) -> bool:
            multiple = critical_t(seeds - 1, self.comparisons) + _POWER_Z
            return multiple * self.deviation < margin * math.sqrt(seeds)

        counts = range(self.seeds + 1, MOST_SEEDS + 1)
        first = bisect_left(counts, True, key=suffice)
        return counts[first] if first < len(counts) else None


@lru_cache(maxsize=1024)
def critical_t(degrees: int, comparisons: int, sides: int = 2) -> float:
    """The critical t value for a family-wise error rate of ALPHA over these comparisons."""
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
        return Gap(mean, None, smallest=mean)
    own = variance_of([gaps])
    estimate = own.pooled_with(pooled)
    margin = max(
        critical_t(estimate.degrees, comparisons, sides) * math.sqrt(estimate.variance),
        # Borrowed degrees of freedom overstate what is known of a cell that is far noisier than
        # the rest. Its own interval, corrected for a few such cells, bounds the false alarms.
        critical_t(own.degrees, min(comparisons, _NOISY_CELLS), sides) * math.sqrt(own.variance),
    )
    deviation = math.sqrt(estimate.variance)
    return Gap(mean, margin / math.sqrt(len(gaps)), len(gaps), deviation, comparisons, min(gaps))


def variance_of(sets: Sequence[Sequence[float]]) -> Variance:
    """The pooled within-set variance of sets of repeats."""
    squares, degrees = 0.0, 0
    for values in filter(None, sets):
        mean = math.fsum(values) / len(values)
        squares += math.fsum((value - mean) ** 2 for value in values)
        degrees += len(values) - 1
    return Variance(squares / degrees if degrees else 0.0, degrees)


def pooled_variance(cells: Sequence[BySeed]) -> Variance | None:
    """The variance of a paired difference, from a two-way ANOVA on cell and seed."""
    repeated = [cell for cell in cells if len(cell) > 1]
    seeds = set.intersection(*map(set, repeated)) if repeated else set()
    if len(repeated) < 2 or len(seeds) < 2:
        return None
    table = np.array([[cell[seed] for seed in seeds] for cell in repeated])
    residuals = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()
    degrees = (len(repeated) - 1) * (len(seeds) - 1)
    return Variance(2 * float((residuals**2).sum()) / degrees, degrees)
