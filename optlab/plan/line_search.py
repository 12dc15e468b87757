"""A coordinate search over optimizer options, given the losses so far. It is independent of trials.

The search moves one option at a time from the best point. Its proposals depend on the points
alone, so replaying stored results resumes it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

_LONGEST_STRIDE = 10.0
_LEADING_TRIALS = 6
"""Enough to bracket lr and refine it, before other options are judged at it."""
_LOWEST, _HIGHEST = 1e-12, 1e6


class Point(NamedTuple):
    options: dict[str, Any]
    loss: float | None
    """None where the trial failed, which is worse than any loss."""


@dataclass(frozen=True)
class Listed:
    """An option with a fixed set of values, the first of which is where it starts."""

    values: tuple[Any, ...]

    @property
    def start(self) -> Any:
        return self.values[0]

    def opening(self) -> list[Any]:
        return list(self.values)


@dataclass(frozen=True)
class LogRange:
    """A positive number, searched by ratios."""

    start: float
    natural: float
    """The optimizer's default value, which is tried even if the start is far from it."""
    ratio: float = math.sqrt(10)
    allows_zero: bool = False

    def opening(self) -> list[float]:
        """The first three values, which cover both the start and the default."""
        start, natural, ratio = self.start, self.natural, self.ratio
        if natural / ratio < start < natural * ratio:
            return [start, _rounded(start * ratio), _rounded(start / ratio)]
        beyond = natural * ratio if start < natural else natural / ratio
        return [start, natural, _rounded(beyond)]

    def beyond(self, losses: Mapping[float, float], best: float) -> float | None:
        """The next value outwards, if the best is the highest or the lowest so far."""
        values = sorted(losses)
        if best == 0 or values[0] < best < values[-1]:
            return None
        if best == values[0] and self.allows_zero:
            return 0.0
        upwards = best == values[-1] and len(values) > 1
        inner = values[-2] if upwards else values[min(1, len(values) - 1)]
        last = max(best / inner, inner / best) if inner else self.ratio
        # Strides grow, so that a start far from the best value costs few trials.
        stride = min(max(last, self.ratio) ** 2, _LONGEST_STRIDE)
        return _rounded(best * stride if upwards else best / stride)

    def following(self, losses: Mapping[float, float], best: float) -> float | None:
        """A value not yet tried: outwards from an edge, or else beside the best."""
        outwards = self.beyond(losses, best)
        if outwards is not None and (outwards == 0 or _LOWEST <= outwards <= _HIGHEST):
            return outwards

        def priority(gap: tuple[float, float]) -> float:
            width = math.log(gap[1] / gap[0])
            if best not in gap:
                return width - math.log(_HIGHEST / _LOWEST)
            # Of two sides about as wide, the minimum is likelier on that with the lower neighbour.
            other = gap[0] if gap[1] == best else gap[1]
            return width * (1.5 if losses[other] <= lower_neighbour else 1.0)

        gaps = list(pairwise(sorted(value for value in losses if value > 0)))
        lower_neighbour = min(
            (losses[value] for gap in gaps if best in gap for value in gap if value != best),
            default=math.inf,
        )
        middles = (_rounded(math.sqrt(a * b)) for a, b in sorted(gaps, key=priority, reverse=True))
        return next((value for value in middles if value not in losses), None)


Dimension = Listed | LogRange


@dataclass(frozen=True)
class LineSearch:
    dimensions: Mapping[str, Dimension]
    """lr first: it matters most, and the other options are judged at its best value."""
    trials: int

    def propose(self, points: Sequence[Point]) -> list[dict[str, Any]]:
        """The next round, whose trials do not depend on each other. Empty when the search ends."""
        left = self.trials - len(points)
        if left <= 0:
            return []
        best = best_of(points)
        centre = best.options if best else {n: each.start for n, each in self.dimensions.items()}
        name, values = self._move(points, left)
        return [centre | {name: value} for value in values[:left]]

    def at_edge(self, points: Sequence[Point]) -> list[str]:
        """The options whose best value is the highest or the lowest that was tried."""
        best = best_of(points)
        return [
            name
            for name, each in self.dimensions.items()
            if best
            and isinstance(each, LogRange)
            and each.beyond(_profile(points, name), best.options[name]) is not None
        ]

    def _move(self, points: Sequence[Point], left: int) -> tuple[str, list[Any]]:
        untried = {
            name: [value for value in each.opening() if value not in _tried(points, name)]
            for name, each in self.dimensions.items()
        }
        first, *others = self.dimensions
        if untried[first]:
            return first, untried[first]
        best, leading = best_of(points), self.dimensions[first]
        if best is None:  # everything diverged, so try a smaller lr
            lower = (
                _rounded(min(_tried(points, first)) / 10) if isinstance(leading, LogRange) else 0
            )
            return first, [lower] if lower >= _LOWEST else []

        following = {
            name: value
            for name, each in self.dimensions.items()
            if isinstance(each, LogRange)
            and (value := each.following(_profile(points, name), best.options[name])) is not None
        }
        edges = [name for name in self.at_edge(points) if name in following]
        if waiting := [name for name in others if untried[name]]:
            spare = left > sum(len(untried[name]) for name in waiting)
            unconverged = first in edges or len(points) < _LEADING_TRIALS
            if spare and unconverged and first in following:
                return first, [following[first]]
            return waiting[0], untried[waiting[0]]
        turn = min(edges or following, key=lambda name: len(_profile(points, name)), default=None)
        return (first, []) if turn is None else (turn, [following[turn]])


def best_of(points: Sequence[Point]) -> Point | None:
    """The point with the lowest loss. The earliest wins ties, so a plateau is no slope."""
    finite = [point for point in points if point.loss is not None]
    return min(finite, key=lambda point: point.loss or 0.0, default=None)


def vertex(points: Sequence[Point], name: str) -> float:
    """The minimum of a parabola in log scale, through the best value and its two neighbours.

    It is the best value itself where that lies at an edge, or beside one that failed.
    """
    losses = _profile(points, name)
    values = sorted(losses)
    best = min(values, key=losses.__getitem__)
    around = values[max(values.index(best) - 1, 0) : values.index(best) + 2]
    if len(around) < 3 or not all(math.isfinite(losses[value]) for value in around):
        return best
    (a, rise_a), _, (b, rise_b) = ((math.log(x / best), losses[x] - losses[best]) for x in around)
    bend = b * rise_a - a * rise_b
    return _rounded(best * math.exp((b * b * rise_a - a * a * rise_b) / bend / 2)) if bend else best


def _tried(points: Sequence[Point], name: str) -> list[Any]:
    return [point.options[name] for point in points]


def _profile(points: Sequence[Point], name: str) -> dict[float, float]:
    """The best loss at each value of one option, whatever the others were."""
    losses: dict[float, float] = {}
    for options, loss in points:
        known = losses.get(options[name], math.inf)
        losses[options[name]] = known if loss is None else min(known, loss)
    return losses


def _rounded(value: float) -> float:
    """Round to two significant digits, which gives the same trial ids on every platform."""
    return float(f"{value:.2g}")
