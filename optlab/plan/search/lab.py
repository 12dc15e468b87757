"""What the race and the confirmation work with: candidates, trials of them, and the time left."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from optlab.plan.line_search import LogRange, Point
from optlab.schema.settings import MinEffect

EMBEDDINGS = "embeddings.lr_scale"
Tuned = dict[str, float]
"""Values of lr, weight_decay and the embeddings' lr_scale."""


@dataclass(eq=False, kw_only=True)
class Candidate:
    """One way to compute the updates, in the quickest set-up that fits."""

    label: str
    rule: str
    """Equal for variants of one update rule, which start from the same tuned values."""
    lr: LogRange | None
    """Where the search for its lr opens. None if it takes no lr."""
    tuned: Tuned
    """Its best values so far. It is tuned over these keys."""
    timings: list[tuple[float, int]]
    """Seconds per step, each with the steps that it was measured over."""
    compile_seconds: float = 0.0
    """Zero unless the budget counts it."""
    rates: list[Point] = field(default_factory=list)
    """The trials of the last search for its lr."""
    bracketed: bool = False
    """The best of those rates has a worse one on each side."""
    slope: float = 0.0
    """How its final loss changes with the logarithm of its steps, as the race last saw."""

    @property
    def step_seconds(self) -> float:
        """The median over all timed steps, which a temporary slowdown leaves alone."""
        remaining = sum(steps for _, steps in self.timings) / 2
        for seconds, steps in sorted(self.timings):
            if (remaining := remaining - steps) <= 0:
                return seconds
        raise AssertionError("a candidate starts with its probe's timing")


class Attempt(NamedTuple):
    """One complete schedule of a candidate."""

    candidate: Candidate
    tuned: Tuned
    steps: int
    seed: int
    final: bool = False
    """It runs in the very set-up, and is a trial of the final comparison."""


class Outcome(NamedTuple):
    loss: float | None
    """None if the trial failed."""
    step_seconds: float | None = None
    failure: str | None = None


@dataclass(kw_only=True)
class Lab(ABC):
    baseline: Candidate
    baseline_steps: int
    equal_time: bool
    min_effect: MinEffect
    dropped: dict[Candidate, str] = field(default_factory=dict)
    """Each with the reason, in the order in which they fell."""
    cut_short: bool = False
    """For lack of time, a candidate was dropped, or the call or the speed-up was left open."""

    @property
    @abstractmethod
    def seconds_left(self) -> float: ...

    @abstractmethod
    def cost(self, attempts: Sequence[Attempt]) -> float:
        """The wall time that a round of these would take."""

    @abstractmethod
    def train(self, attempts: Sequence[Attempt]) -> list[Outcome]: ...

    @abstractmethod
    def announce(self, stage: str, leader: Candidate | None) -> None: ...

    def run(self, attempts: Sequence[Attempt]) -> list[Outcome]:
        """One round, whose trials do not depend on each other."""
        outcomes = self.train(attempts) if attempts else []
        for attempt, outcome in zip(attempts, outcomes, strict=True):
            if outcome.step_seconds:
                attempt.candidate.timings.append((outcome.step_seconds, attempt.steps))
        return outcomes

    @property
    def budget_seconds(self) -> float:
        """The time that the suite's budget gives the baseline."""
        return self.baseline.compile_seconds + self.baseline_steps * self.baseline.step_seconds

    def steps(self, candidate: Candidate, share: float = 1.0) -> float:
        """A candidate's steps in a share of the budget, by what is known of its speed."""
        whole: float = self.baseline_steps
        if self.equal_time:
            whole = (self.budget_seconds - candidate.compile_seconds) / candidate.step_seconds
        return max(1.0, share * whole)

    def cost_of(
        self, candidates: Iterable[Candidate], shares: Sequence[float], final: bool = False
    ) -> float:
        """The wall time of a trial of each candidate at each of these shares of the budget."""
        return self.cost(
            [
                Attempt(each, each.tuned, math.ceil(self.steps(each, share)), 0, final)
                for each in candidates
                for share in shares
            ]
        )
