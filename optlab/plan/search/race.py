"""The race: tuning every update rule on short but complete schedules, and dropping the slow ones.

Budgets double from an eighth of the suite's. Each has a seed of its own, so that one lucky seed
cannot carry a rule through. Every rule that goes on is tuned exactly as the baseline is.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

from optlab.analysis.units import as_gap
from optlab.plan.budget import on_grid
from optlab.plan.line_search import LineSearch, LogRange, Point, best_of, vertex
from optlab.plan.search.confirm import least_cost
from optlab.plan.search.lab import EMBEDDINGS, Attempt, Candidate, Lab, Outcome, Tuned
from optlab.schema.search import RacePoint

SHARES = (1 / 8, 1 / 4, 1 / 2, 1.0)
_FEWEST_STEPS = 16
SEEDS = (10_000, 10_001, 10_002, 10_003)
_OPENING_TRIALS, _LATER_TRIALS = 8, 5
"""The most trials in which an lr is bracketed."""
_WIDEST_BRACKET = 12.0
_LATER_RATIO = 1.8
_MOST_VARIANTS = 3
_CROWD = 10
"""Of more rivals than this, only the better half, or this many, go on to half of the budget."""
_MOST_DECAYED, _MOST_AT_WHOLE, _MOST_FINALISTS = 6, 4, 3
"""The most rivals that are tuned over weight decay, run the whole budget, and are confirmed."""
_MOVEMENTS = 2.0
"""How many of the typical movements between two budgets a rule is allowed to be behind."""
_TYPICAL_TRIALS = ((1 / 8,) * 4 + (1 / 4,), (1 / 4,) * 2, (1 / 2,) * 5, (1.0,) * 3)
"""For planning, the shares of the budget that one rule trains for at each stage."""
_DECAY_TRIALS = 2


@dataclass(eq=False)
class _Rule:
    """An update rule in the race, in the variant that stands for it."""

    lead: Candidate
    variants: list[Candidate]
    best: dict[float, tuple[int, float]] = field(default_factory=dict)
    """By share of the budget, the steps and the loss of its best trial."""
    failure: str | None = None


def least_seconds(lab: Lab, rival: Candidate) -> float:
    """What a search needs to be of use: the baseline and one rival, tuned and confirmed."""
    pair = [lab.baseline, rival]
    return lab.cost_of(pair, sum(_TYPICAL_TRIALS[:3], ())) + least_cost(lab, pair)


@dataclass
class Race:
    lab: Lab
    points: list[RacePoint] = field(default_factory=list)
    """Each rule's best loss at each budget."""
    _rules: list[_Rule] = field(default_factory=list)
    _share: float = SHARES[0]

    def run(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """The finalists, the baseline first. Of one rule's candidates, the first leads it."""
        by_rule: dict[str, list[Candidate]] = {}
        for candidate in candidates:
            by_rule.setdefault(candidate.rule, []).append(candidate)
        self._rules = [_Rule(lead, others) for lead, *others in by_rule.values()]
        self._keep_affordable(0)

        self._begin(SHARES[0])
        self._bracket_lr(opening=True)
        self._begin(SHARES[1])
        self._try(lambda tuned: [])
        self._drop_behind()
        self._keep_affordable(1)
        self._tune_embeddings()
        self._keep_closest(_rivals_at_half(self._rules))

        self._begin(SHARES[2])
        self._bracket_lr()
        self._drop_behind()
        self._keep_closest(_MOST_DECAYED)
        self._try(_other_decays)
        self._choose_variants()
        self._drop_behind()

        if self._affords(self._rules[:1] + self._ranked()[1:2], 3, last=3):
            self._keep_closest(_MOST_AT_WHOLE)
            self._keep_affordable(3)
            self._begin(SHARES[3])
            self._bracket_lr()
            self._drop_behind()
        self._keep_closest(_MOST_FINALISTS)
        self._record()
        return [rule.lead for rule in self._ranked()]

    def _begin(self, share: float) -> None:
        leader = min(self._rules, key=self._score).lead if self._record() else None
        self._share = share
        part = "the whole" if share == 1 else f"1/{1 / share:.0f} of the"
        self.lab.announce(f"race at {part} budget", leader)

    def _record(self) -> bool:
        scored = [rule for rule in self._rules if self._share in rule.best]
        self.points += map(self._point, scored)
        return bool(scored)

    def _point(self, rule: _Rule) -> RacePoint:
        steps, loss = rule.best[self._share]
        return RacePoint(label=rule.lead.label, share=self._share, steps=steps, loss=loss)

    def _attempt(self, candidate: Candidate, tuned: Tuned, steps: int | None = None) -> Attempt:
        whole = self.lab.steps(candidate)
        # Where the baseline's steps are raised to the fewest, a faster rule keeps its advantage.
        fewest = _FEWEST_STEPS * self._share / SHARES[0] * max(1, whole / self.lab.baseline_steps)
        wanted = max(self._share * whole, min(whole, fewest))
        exact = candidate is self.lab.baseline and self._share == 1
        steps = steps or (round(wanted) if exact else on_grid(wanted))
        return Attempt(candidate, tuned, steps, SEEDS[SHARES.index(self._share)])

    def _round(self, asked: list[tuple[_Rule, Tuned]], steps: dict[_Rule, int]) -> list[Outcome]:
        """`steps` keeps one rule's trials alike while its speed becomes better known."""
        attempts = [self._attempt(rule.lead, tuned, steps.get(rule)) for rule, tuned in asked]
        outcomes = self.lab.run(attempts)
        for (rule, _), attempt, outcome in zip(asked, attempts, outcomes, strict=True):
            steps[rule], rule.failure = attempt.steps, outcome.failure or rule.failure
        return outcomes

    def _has_time_for(self, asked: list[tuple[_Rule, Tuned]]) -> bool:
        attempts = [self._attempt(rule.lead, tuned) for rule, tuned in asked]
        finalists = [rule.lead for rule in self._ranked()[:2]]
        return self.lab.cost(attempts) + least_cost(self.lab, finalists) <= self.lab.seconds_left

    def _bracket_lr(self, opening: bool = False) -> None:
        """Try rates until the best has a worse one on each side, then take the curve's minimum."""
        steps: dict[_Rule, int] = {}
        points: dict[_Rule, list[Point]] = {rule: [] for rule in self._rules}
        searches = {rule: _lr_search(rule.lead, opening) for rule in self._rules}
        # Later on, rates that hardly differ in loss lie on the flat bottom of the curve.
        flat = 0.0 if opening else self._floor / 2
        while asked := [
            (rule, rule.lead.tuned | rate)
            for rule in self._rules
            for rate in _next_rates(searches[rule], points[rule], flat)
        ]:
            if not self._has_time_for(asked):
                break
            for (rule, tuned), outcome in zip(asked, self._round(asked, steps), strict=True):
                points[rule].append(Point(tuned, outcome.loss))
        for rule, tried in points.items():
            if (best := best_of(tried)) and best.loss is not None:
                self._improve(rule, steps[rule], best.loss)
                search = searches[rule]
                rule.lead.rates = tried
                rule.lead.bracketed = not search or _is_bracketed(search, tried, flat)
                rule.lead.tuned = rule.lead.tuned | ({"lr": vertex(tried, "lr")} if search else {})
            elif tried and rule is not self._rules[0]:
                self._drop(rule, f"no trial of it was ok ({rule.failure})")

    def _try(self, others: Callable[[Tuned], list[Tuned]]) -> None:
        """Try other values for every rule, and keep those that clearly lower its loss.

        A rule with no loss at this budget first runs at its own, which the others must beat.
        """
        asked = [(rule, rule.lead.tuned) for rule in self._rules if self._share not in rule.best]
        asked += [(rule, tuned) for rule in self._rules for tuned in others(rule.lead.tuned)]
        if not self._has_time_for(asked):
            return
        steps = {
            rule: rule.best[self._share][0] for rule in self._rules if self._share in rule.best
        }
        outcomes = self._round(asked, steps)
        for (rule, tuned), outcome in zip(asked, outcomes, strict=True):
            _, best = rule.best.get(self._share, (0, math.inf))
            if outcome.loss is not None and outcome.loss < best - self._floor / 4:
                self._improve(rule, steps[rule], outcome.loss)
                rule.lead.tuned = tuned

    def _tune_embeddings(self) -> None:
        """Upwards, since embeddings see few gradients: 3 and 10 times the lr, and on to 30."""

        def scaled(tuned: Tuned, start: float, *scales: float) -> list[Tuned]:
            return [tuned | {EMBEDDINGS: x} for x in scales if tuned.get(EMBEDDINGS) == start]

        self._try(lambda tuned: scaled(tuned, 1.0, 3.0, 10.0))
        self._try(lambda tuned: scaled(tuned, 10.0, 30.0))

    def _improve(self, rule: _Rule, steps: int, loss: float) -> None:
        rule.best[self._share] = steps, loss
        before, earlier = rule.best.get(self._share / 2, (steps, loss))
        if steps > 1.3 * before:
            rule.lead.slope = min(0.0, (loss - earlier) / math.log(steps / before))

    def _choose_variants(self) -> None:
        """Try a rule's faster variants at its tuned values. The best takes the rule's place."""
        lab, faster = self.lab, []
        for rule in self._rules:
            quickest = sorted(rule.variants, key=lambda each: each.step_seconds)
            for place, variant in enumerate(quickest):
                gain = rule.lead.step_seconds / variant.step_seconds - 1
                if lab.equal_time and gain < lab.min_effect.speed:
                    lab.dropped[variant] = f"a variant of {rule.lead.label} that is no faster"
                elif place >= _MOST_VARIANTS and lab.equal_time:
                    lab.dropped[variant] = f"other variants of {rule.lead.label} are faster"
                elif self._share not in rule.best:
                    lab.dropped[variant] = f"{rule.lead.label} had no loss to compare it with"
                    lab.cut_short |= rule.failure is None
                else:
                    shared = {k: v for k, v in rule.lead.tuned.items() if k in variant.tuned}
                    variant.tuned, variant.slope = variant.tuned | shared, rule.lead.slope
                    variant.rates, variant.bracketed = rule.lead.rates, rule.lead.bracketed
                    faster.append((rule, _Rule(variant, [], dict(rule.best))))
            rule.variants = []
        asked = [(rival, rival.lead.tuned) for _, rival in faster]
        if not self._has_time_for(asked):
            lab.dropped |= {rival.lead: "there was no time to try it" for _, rival in faster}
            lab.cut_short |= bool(faster)
            return
        steps: dict[_Rule, int] = {}
        families: dict[_Rule, list[_Rule]] = {rule: [rule] for rule in self._rules}
        for (rule, rival), outcome in zip(faster, self._round(asked, steps), strict=True):
            if outcome.loss is None:
                lab.dropped[rival.lead] = f"it failed at {rule.lead.label}'s lr ({outcome.failure})"
            else:
                rival.best[self._share] = steps[rival], outcome.loss
                families[rule].append(rival)
        for rule, family in families.items():
            best = min(family, key=self._score)
            self._rules += [each for each in family if each is not rule]
            for each in family:
                if each is not best and each is not self._rules[0]:
                    gap = as_gap(self._score(each) - self._score(best))
                    self._drop(each, f"its variant {best.lead.label} did better ({gap} in loss)")

    @property
    def _floor(self) -> float:
        """The smallest gap in loss that matters."""
        losses = [loss for _, loss in self._rules[0].best.values()]
        return self.lab.min_effect.for_loss(losses[-1] if losses else 0.0)

    def _score(self, rule: _Rule, share: float | None = None) -> float:
        """Its loss at a budget, corrected for steps that its speed, as now known, did not earn."""
        share = share or self._share
        if share not in rule.best:
            return math.inf
        steps, loss = rule.best[share]
        baseline = self._rules[0]
        earned = self.lab.steps(rule.lead) / self.lab.baseline_steps
        reference = baseline.best[share][0] if share in baseline.best else steps / earned
        return loss + rule.lead.slope * math.log(earned * reference / steps)

    def _variant_gain(self, rule: _Rule) -> float:
        """How far the extra steps of its fastest untried variant would lower its loss."""
        fastest = min(each.step_seconds for each in (rule.lead, *rule.variants))
        return -rule.lead.slope * math.log(rule.lead.step_seconds / fastest) * self.lab.equal_time

    def _ranked(self) -> list[_Rule]:
        """The baseline, the best rival at the longest budget so far, and then the others.

        Those are credited with their untried variants. One with no loss at that budget is last.
        """
        rivals, share = self._rules[1:], self._longest_share
        best = min(rivals, key=lambda rule: self._score(rule, share), default=None)
        rivals.sort(key=lambda r: (r is not best, self._score(r, share) - self._variant_gain(r)))
        return [self._rules[0], *rivals]

    @property
    def _longest_share(self) -> float:
        return max((share for rule in self._rules[1:] for share in rule.best), default=SHARES[0])

    def _keep_closest(self, rivals: int) -> None:
        for rule in self._ranked()[rivals + 1 :]:
            self._drop(rule, f"{self._standing(rule)}, and others were closer")

    def _drop_behind(self) -> None:
        """Drop the rules that are behind by more than rankings have moved between budgets."""
        share = self._share
        rules = [r for r in self._rules if share in r.best and share / 2 in r.best]
        if len(rules) < 2:
            return
        now = {rule: self._score(rule) for rule in rules}
        gains = {rule: self._score(rule, share / 2) - now[rule] for rule in rules}
        leader = min(rules, key=now.__getitem__)
        movement = median(abs(gains[r] - gains[leader]) for r in rules if r is not leader)
        doublings = math.log2(1 / share)
        for rule in rules:
            allowed = (
                self._floor
                + _MOVEMENTS * movement * math.sqrt(max(doublings, 0.25))
                + doublings * max(0.0, gains[rule] - gains[leader])
                + self._variant_gain(rule)
            )
            if (
                now[rule] - now[leader] > allowed
                and rule.lead.bracketed
                and rule is not self._rules[0]
            ):
                self._drop(rule, f"{self._standing(rule)}, which is more than rankings moved")

    def _standing(self, rule: _Rule) -> str:
        share = max(rule.best, default=None)
        if rule.failure and self._longest_share not in rule.best:
            return f"its last trial failed ({rule.failure})"
        if share is None:
            return "it was not tried"
        leader = min(self._rules, key=lambda each: self._score(each, share))
        gap = as_gap(self._score(rule, share) - self._score(leader, share))
        part = "the whole" if share == 1 else f"1/{1 / share:.0f} of the"
        return f"its loss was {gap} against {leader.lead.label} at {part} budget"

    def _affords(self, rules: list[_Rule], stage: int, last: int = 2) -> bool:
        """Whether these can run this stage, and the first two go on through `last` to the end."""
        leads = [rule.lead for rule in rules]
        cost = self.lab.cost_of(leads, _TYPICAL_TRIALS[stage])
        if stage == 1:  # Time drops no rule between this stage and the next.
            at_half = leads[: _rivals_at_half(rules) + 1]
            cost += self.lab.cost_of(at_half, _TYPICAL_TRIALS[2][_DECAY_TRIALS:])
            cost += self.lab.cost_of(leads[: _MOST_DECAYED + 1], _TYPICAL_TRIALS[2][:_DECAY_TRIALS])
        else:
            cost += self.lab.cost_of(leads[:2], sum(_TYPICAL_TRIALS[stage + 1 : last + 1], ()))
        return cost + least_cost(self.lab, leads[:2]) <= self.lab.seconds_left

    def _keep_affordable(self, stage: int) -> None:
        rules = self._ranked()
        while len(rules) > 2 and not self._affords(rules, stage):
            last = rules.pop()
            self._drop(last, f"{self._standing(last)}, and there was no time to go on with it")
            self.lab.cut_short = True

    def _drop(self, rule: _Rule, why: str) -> None:
        self.points += [self._point(rule)] if self._share in rule.best else []
        self._rules.remove(rule)
        self.lab.dropped[rule.lead] = why
        for variant in rule.variants:
            self.lab.dropped[variant] = f"a variant of {rule.lead.label}, which was dropped"


def _rivals_at_half(rules: list[_Rule]) -> int:
    return max(_CROWD, len(rules) // 2)


def _lr_search(candidate: Candidate, opening: bool) -> LineSearch | None:
    if candidate.lr is None:
        return None
    if opening:
        return LineSearch({"lr": candidate.lr}, _OPENING_TRIALS)
    lr = candidate.tuned["lr"]
    return LineSearch({"lr": LogRange(lr, lr, _LATER_RATIO)}, _LATER_TRIALS)


def _next_rates(search: LineSearch | None, points: list[Point], flat: float) -> list[Tuned]:
    if search is None:
        return [] if points else [{}]
    if points and _is_bracketed(search, points, flat) and _bracket(points) <= _WIDEST_BRACKET:
        return []
    return [{"lr": options["lr"]} for options in search.propose(points)]


def _is_bracketed(search: LineSearch, points: list[Point], flat: float) -> bool:
    losses = sorted(loss for _, loss in points if loss is not None)
    on_flat = len(losses) > 1 and losses[1] - losses[0] < flat
    return bool(losses) and (on_flat or not search.at_edge(points))


def _bracket(points: list[Point]) -> float:
    """The ratio between the rates on either side of the best."""
    best = best_of(points)
    assert best
    rates = sorted(options["lr"] for options, _ in points)
    place = rates.index(best.options["lr"])
    return rates[min(place + 1, len(rates) - 1)] / rates[max(place - 1, 0)]


def _other_decays(tuned: Tuned) -> list[Tuned]:
    decay = tuned.get("weight_decay")
    if decay is None:
        return []
    others = (
        (0.01, 0.1) if decay == 0 else (0.0, float(f"{min(10 * decay, 3 * decay**0.5 / 2):.1g}"))
    )
    return [tuned | {"weight_decay": value} for value in others if value != decay]
