"""The search's error rates, against update rules whose true losses are known."""

import math

import pytest
from support.simulated_search import MIN_EFFECT, STEPS, search, true_speedup

from optlab.plan.line_search import Point, vertex

SEARCHES = [(150, 8), *(pytest.param(1000, rules, marks=pytest.mark.slow) for rules in (8, 22))]


@pytest.mark.parametrize(("count", "rules"), SEARCHES)
def test_the_winner_is_near_the_best_and_its_interval_covers_the_truth(count, rules):
    near, covered = [], []
    for seed in range(count):
        lab, confirmation, speedup = search(seed, rules)
        winner, best = confirmation.winner, min(each.final for each in lab.truth.values())
        near.append(lab.truth[winner].final - best <= MIN_EFFECT)
        if winner is not lab.baseline:
            low, high = speedup.bounds if speedup else (math.inf, math.inf)
            covered.append(low <= true_speedup(lab, winner) <= high)
    assert sum(near) >= 0.9 * count
    assert len(covered) > count / 2
    assert sum(covered) >= 0.9 * len(covered)


@pytest.mark.parametrize(("count", "rules"), SEARCHES)
def test_equal_rules_seldom_beat_the_baseline(count, rules):
    found = (search(seed, rules, equal=True) for seed in range(count))
    assert sum(each.winner is not lab.baseline for lab, each, _ in found) <= 0.06 * count


@pytest.mark.parametrize("runs", [20, 30, 45])
def test_it_keeps_to_its_time_and_still_answers(runs):
    for seed in range(20):
        lab, confirmation, _ = search(seed, seconds=runs * STEPS)
        assert lab.spent <= 1.1 * runs * STEPS
        assert len(confirmation.outcomes[confirmation.winner]) >= 2


def test_the_baseline_is_tuned_as_hard_as_any_finalist_and_never_dropped():
    def tuned(lab, candidate):
        tried = [a.tuned for a in lab.attempts if a.candidate is candidate and a.seed >= 10_000]
        seeds = {a.seed for a in lab.attempts if a.candidate is candidate and a.seed >= 10_000}
        return seeds, {key for key in tried[0] if len({each[key] for each in tried}) > 2}

    for seed in range(20):
        lab, confirmation, _ = search(seed)
        assert lab.baseline not in lab.dropped
        assert len(tuned(lab, lab.baseline)[1]) == 3
        assert all(tuned(lab, each) == tuned(lab, lab.baseline) for each in confirmation.finalists)


def test_the_vertex_of_a_parabola_is_its_minimum():
    points = [Point({"lr": lr}, math.log(lr / 0.004) ** 2) for lr in (0.001, 0.003, 0.03, 0.1)]
    assert vertex(points, "lr") == 0.004
    assert vertex([*points[:2], Point({"lr": 0.03}, None)], "lr") == 0.003
