"""Confirming the finalists on seeds that chose nothing, and measuring the winner's speed-up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from optlab.analysis.intervals import Gap, paired_gap
from optlab.analysis.units import as_gap
from optlab.plan.budget import on_grid
from optlab.plan.search.lab import Attempt, Candidate, Lab, Outcome

LOOKS = (3, 5, 8, 12)
"""The numbers of seeds at which a call may be made. The error rate is split evenly among them."""
_SHORTENINGS = 4
_NEAR = 0.12
"""In log steps: a schedule this close to the one that just meets the loss ends the shortening."""
_SPEEDUP_SEEDS = 5


def least_cost(lab: Lab, finalists: Sequence[Candidate]) -> float:
    """The wall time of the first look, and of a speed-up."""
    return lab.cost_of(finalists, [1.0] * LOOKS[0], final=True) + _speedup_cost(lab, finalists[-1])


def _speedup_cost(lab: Lab, winner: Candidate) -> float:
    return lab.cost_of([winner], [0.6] * 2 * LOOKS[0])


@dataclass
class Speedup:
    ratio: float
    bounds: tuple[float, float] | None
    steps: int
    """In which the winner's complete schedule meets the baseline's loss."""


@dataclass
class Confirmation:
    lab: Lab
    finalists: list[Candidate]
    """The baseline first, and then the most promising."""
    seeds: Sequence[int]
    """As many as the last look needs."""
    steps: dict[Candidate, int] = field(default_factory=dict)
    outcomes: dict[Candidate, dict[int, Outcome]] = field(default_factory=dict)

    def run(self) -> None:
        lab = self.lab
        while len(self.finalists) > 2 and least_cost(lab, self.finalists) > lab.seconds_left:
            lab.dropped[self.finalists.pop()] = "it was behind, and there was no time to confirm it"
            lab.cut_short = True
        self.steps = {each: round(lab.steps(each)) for each in self.finalists}
        self.outcomes = {each: {} for each in self.finalists}
        done = 0
        behind: dict[Candidate, Candidate] = {}  # with the leader that each lost to
        for look in LOOKS:
            lab.announce(f"confirming on {look} seeds", self.leader if done else None)
            count = self._affordable(self.seeds[done:look], first=not done)
            self._train(self.seeds[done : done + count])
            done += count
            for each, ahead in list(behind.items()):
                if ahead in lab.dropped and ahead not in behind:  # it has failed since
                    del lab.dropped[each], behind[each]
            for each in self.rivals:
                gap = self.gap(each, self.leader)
                if each is not lab.baseline and gap.call(self._floor) == "worse":
                    standing = f"its loss was {as_gap(gap.mean)} against {self.leader.label}"
                    behind[each] = self.leader
                    lab.dropped[each] = f"{standing} on {gap.seeds} new seeds"
            lab.cut_short |= done < look and bool(self.open)
            if done < look or not self.open:
                break

    def _attempts(self, seeds: Sequence[int]) -> list[Attempt]:
        # Seed by seed, so that a temporary slowdown does not fall on one candidate.
        return [Attempt(c, c.tuned, self.steps[c], seed, True) for seed in seeds for c in self.left]

    def _affordable(self, seeds: Sequence[int], first: bool) -> int:
        """The first look may use the speed-up's time, and always has one seed."""
        left = self.lab.seconds_left - (0 if first else _speedup_cost(self.lab, self.leader))
        fit = (
            n for n in range(len(seeds), 0, -1) if self.lab.cost(self._attempts(seeds[:n])) <= left
        )
        return next(fit, int(first))

    def _train(self, seeds: Sequence[int]) -> None:
        attempts = self._attempts(seeds)
        for attempt, outcome in zip(attempts, self.lab.run(attempts), strict=True):
            if outcome.loss is not None:
                self.outcomes[attempt.candidate][attempt.seed] = outcome
            else:
                why = f"it failed on seed {attempt.seed} ({outcome.failure})"
                self.lab.dropped.setdefault(attempt.candidate, why)

    @property
    def left(self) -> list[Candidate]:
        return [each for each in self.finalists if each not in self.lab.dropped]

    @property
    def leader(self) -> Candidate:
        return min(
            self.left, key=lambda each: self.gap(each, self.left[0]).mean, default=self.lab.baseline
        )

    @property
    def rivals(self) -> list[Candidate]:
        leader = self.leader
        return [each for each in self.left if each is not leader]

    @property
    def winner(self) -> Candidate | None:
        """The best of those that clearly beat the baseline, or else the baseline.

        Tuning leaves the baseline a little short of its best, so a gain's whole interval must
        also clear half of `min_effect`.
        """
        baseline = self.lab.baseline
        if baseline not in self.left:
            return self.leader if self.left else None
        gaps = {each: self.gap(each, baseline) for each in self.left}
        floor = self._floor
        better = [
            each
            for each, gap in gaps.items()
            if gap.call(floor) == "better" and gap.bounds and gap.bounds[1] < -floor / 2
        ]
        return min(better, key=lambda each: gaps[each].mean, default=baseline)

    @property
    def open(self) -> list[Candidate]:
        """The finalists that could still be better than the winner by a gap that matters."""
        winner = self.winner
        gaps = {each: self.gap(each, winner) for each in self.left if winner and each is not winner}
        return [c for c, gap in gaps.items() if not gap.bounds or gap.bounds[0] < -self._floor]

    @property
    def as_good(self) -> list[Candidate]:
        """The finalists that are not clearly worse than the winner, and cannot be much better."""
        winner, unsettled = self.winner, self.open
        others = [each for each in self.left if each is not winner and each not in unsettled]
        return [
            each
            for each in others
            if winner and self.gap(each, winner).call(self._floor) != "worse"
        ]

    def gap(self, candidate: Candidate, other: Candidate) -> Gap:
        """In final loss. At equal time it is corrected by the time that each trial really took."""
        losses, others = {}, {}
        for seed, outcome in self.outcomes[candidate].items():
            if (paired := self.outcomes[other].get(seed)) and paired.loss is not None:
                assert outcome.loss is not None
                losses[seed], others[seed] = outcome.loss, paired.loss
                if self.lab.equal_time:
                    late = self._log_seconds(candidate, seed) - self._log_seconds(other, seed)
                    losses[seed] -= late * (candidate.slope + other.slope) / 2
        comparisons = len(LOOKS) * (len(self.finalists) - 1)
        return paired_gap(losses, others, comparisons) or Gap(0.0, None)  # type: ignore[arg-type]

    @property
    def _floor(self) -> float:
        losses = (
            [each.loss or 0.0 for each in self.outcomes[self.left[0]].values()] if self.left else []
        )
        return self.lab.min_effect.for_loss(fmean(losses or [0.0]))

    def _log_seconds(self, candidate: Candidate, seed: int, steps: float | None = None) -> float:
        step = self.outcomes[candidate][seed].step_seconds or candidate.step_seconds
        return math.log(candidate.compile_seconds + (steps or self.steps[candidate]) * step)

    def speedup(self) -> Speedup | None:
        """Shorten the winner's complete schedule until it just meets the baseline's loss.

        None if no shorter one could run.
        """
        lab, winner = self.lab, self.winner
        if winner is None or winner is lab.baseline or lab.baseline not in self.left:
            return None
        lab.announce("measuring the speed-up", winner)
        seeds = list(self.outcomes[winner])[:_SPEEDUP_SEEDS]
        target = {seed: self.outcomes[lab.baseline][seed].loss or 0.0 for seed in seeds}
        whole = self.steps[winner]
        gaps = {whole: {s: (self.outcomes[winner][s].loss or 0.0) - target[s] for s in seeds}}
        lead = fmean(gaps[whole].values())
        wanted = whole * (
            min(max(math.exp(min(-lead / winner.slope, 0)), 0.2), 0.7) if winner.slope else 0.5
        )
        for _ in range(_SHORTENINGS):
            steps = on_grid(wanted)
            attempts = [Attempt(winner, winner.tuned, steps, seed) for seed in seeds]
            if steps in gaps:
                break
            if lab.cost(attempts) > lab.seconds_left:
                lab.cut_short |= len(gaps) == 1
                break
            losses = [outcome.loss for outcome in lab.run(attempts)]
            if None in losses:
                break
            gaps[steps] = {s: (x or 0.0) - target[s] for s, x in zip(seeds, losses, strict=True)}
            crossing = _crossing(gaps)
            wanted = max(crossing[0], steps / 4) if crossing else min(gaps) / 2
            if crossing and min(abs(math.log(each / crossing[0])) for each in gaps) < _NEAR:
                break
        if not (crossing := _crossing(gaps)):
            return None
        meets, by_seed = crossing
        if not min(gaps) / 1.5 <= meets <= max(gaps) * 1.5:
            return None  # too far outside the schedules that ran
        own = {seed: self._log_seconds(winner, seed, by_seed[seed]) for seed in seeds}
        gap = paired_gap({seed: self._log_seconds(lab.baseline, seed) for seed in seeds}, own, 1)  # type: ignore[arg-type]
        assert gap
        bounds = gap.bounds and (math.exp(gap.bounds[0]), math.exp(min(gap.bounds[1], 700)))
        return Speedup(math.exp(gap.mean), bounds, max(1, round(meets)))


def _crossing(gaps: dict[int, dict[int, float]]) -> tuple[float, dict[int, float]] | None:
    """The steps at which the mean gap to the baseline's loss is zero, and each seed's own.

    It interpolates in log steps, from the schedule that came nearest. The slope is taken over a
    wide span, since noise would swamp that between two close schedules.
    """
    means = {steps: fmean(by_seed.values()) for steps, by_seed in gaps.items()}
    near = min(means, key=lambda steps: abs(means[steps]))
    others = [steps for steps in means if steps != near]
    if not others:
        return None
    other = min(others, key=lambda steps: abs(abs(math.log(steps / near)) - math.log(1.5)))
    slope = (means[other] - means[near]) / math.log(other / near)
    if slope >= 0:
        return None

    def meets(gap: float) -> float:
        return near * math.exp(max(-10.0, min(10.0, -gap / slope)))

    return meets(means[near]), {seed: meets(gap) for seed, gap in gaps[near].items()}
