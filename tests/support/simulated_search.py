"""Searches over update rules whose true losses come from a formula."""

import math
import random
from dataclasses import dataclass, field

from optlab.plan.line_search import LogRange
from optlab.plan.search.confirm import Confirmation
from optlab.plan.search.lab import EMBEDDINGS, Candidate, Lab, Outcome
from optlab.plan.search.race import Race
from optlab.schema.settings import MinEffect

STEPS = 400
MIN_EFFECT = 0.01


@dataclass
class Truth:
    """A power law in the steps, with penalties for options that are off their best."""

    final: float
    """The loss in the whole budget, at the best options."""
    scale: float
    exponent: float
    step_seconds: float
    best_lr: float
    lr_drift: float
    curvature: float
    embeddings_gain: float
    decay_gain: float
    noise: float

    def loss(self, steps, tuned):
        share = steps * self.step_seconds / STEPS
        off = math.log10(tuned["lr"] / (self.best_lr * share**-self.lr_drift))
        if off > 1.3:
            return None
        loss = self.final + self.scale * (share**-self.exponent - 1)
        loss += self.curvature * (1.5 if off > 0 else 1) * (math.hypot(off, 0.7) - 0.7) * 1.4
        loss += self.embeddings_gain * (math.log10(tuned[EMBEDDINGS]) - 1) ** 2
        return loss + self.decay_gain * abs(tuned["weight_decay"] - 0.1) * 10


def truths(rng, count, equal):
    """Unless `equal`, the curves cross: a rule's speed of descent is drawn apart from its end."""
    found = []
    for index in range(count):
        found.append(
            Truth(
                final=2.3 if equal else rng.gauss(2.3, 0.06),
                scale=rng.uniform(0.5, 0.8),
                exponent=rng.uniform(0.25, 0.35),
                step_seconds=rng.uniform(0.85, 2) if index else 1.0,
                best_lr=1e-3 * 10 ** rng.uniform(-1.5, 2),
                lr_drift=rng.uniform(0, 0.3),
                curvature=rng.uniform(0.1, 0.3),
                embeddings_gain=rng.uniform(0, 0.04),
                decay_gain=rng.uniform(0, 0.01),
                noise=0.002 * 5 ** rng.random(),
            )
        )
    return found


@dataclass(kw_only=True)
class SimulatedLab(Lab):
    truth: dict
    rng: random.Random
    seconds: float = math.inf
    attempts: list = field(default_factory=list)
    spent: float = 0.0
    _draws: dict = field(default_factory=dict)

    @property
    def seconds_left(self):
        return self.seconds - self.spent

    def cost(self, attempts):
        return sum(each.steps * each.candidate.step_seconds for each in attempts)

    def announce(self, stage, leader):
        pass

    def train(self, attempts):
        self.attempts += attempts
        return [self._outcome(each) for each in attempts]

    def _outcome(self, attempt):
        truth = self.truth[attempt.candidate]
        step_seconds = truth.step_seconds * self.rng.lognormvariate(0, 0.03)
        self.spent += attempt.steps * step_seconds
        loss = truth.loss(attempt.steps, attempt.tuned)
        if loss is None:
            return Outcome(None, failure="diverged")
        # A seed moves all rules alike, each rule in its own way, and each trial a little more.
        shared = self._draws.setdefault(attempt.seed, self.rng.gauss(0, 0.015))
        own = self._draws.setdefault((attempt.seed, attempt.candidate), self.rng.gauss(0, 0.8))
        return Outcome(loss + shared + truth.noise * (own + self.rng.gauss(0, 0.6)), step_seconds)


def search(seed, rules=8, equal=False, seconds=math.inf):
    """The lab, the confirmation and the speed-up of one search."""
    rng = random.Random(seed)
    truth = {
        Candidate(
            label=f"rule {index}",
            rule=str(index),
            lr=LogRange(1e-3, 1e-3),
            tuned={"lr": 1e-3, "weight_decay": 0.01, EMBEDDINGS: 1.0},
            timings=[(each.step_seconds * rng.lognormvariate(0, 0.08), 20)],
        ): each
        for index, each in enumerate(truths(rng, rules, equal))
    }
    lab = SimulatedLab(
        baseline=next(iter(truth)),
        baseline_steps=STEPS,
        equal_time=True,
        min_effect=MinEffect(loss=MIN_EFFECT),
        truth=truth,
        rng=rng,
        seconds=seconds,
    )
    confirmation = Confirmation(lab, Race(lab).run(list(truth)), range(12))
    confirmation.run()
    return lab, confirmation, confirmation.speedup()


def true_speedup(lab, winner):
    """By bisection on the formula, at the options that the search chose for both."""
    target = lab.truth[lab.baseline].loss(STEPS, lab.baseline.tuned)
    truth, low, high = lab.truth[winner], 1.0, 10.0 * STEPS
    while high / low > 1.0001:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if truth.loss(middle, winner.tuned) > target else (low, middle)
    return STEPS / (low * truth.step_seconds)
