import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from optlab.plan.line_search import LineSearch, Listed, LogRange, Point, best_of


def run(search, loss):
    points = []
    while proposals := search.propose(points):
        points += [Point(options, loss(**options)) for options in proposals]
    return points


def bowl(best, diverges_above=math.inf):
    return lambda lr, **_: None if lr > diverges_above else math.log10(lr / best) ** 2


def decades_off(points, best):
    return abs(math.log10(best_of(points).options["lr"] / best))


@given(start=st.floats(-7, 2), best=st.floats(-9, 3), trials=st.integers(1, 40))
def test_spends_exactly_its_trials_and_never_repeats_one(start, best, trials):
    search = LineSearch({"lr": LogRange(10**start, 1e-3)}, trials)
    rates = [point.options["lr"] for point in run(search, bowl(10**best))]
    assert len(set(rates)) == len(rates) == trials
    assert rates[0] == 10**start


@pytest.mark.parametrize("best", [1e-4, 5e-4, 1e-3, 2e-3, 7e-3, 1.5e-2])
def test_six_trials_come_within_a_factor_of_two(best):
    search = LineSearch({"lr": LogRange(1e-3, 1e-3)}, 6)
    points = run(search, bowl(best))
    assert decades_off(points, best) < math.log10(2)
    assert not search.at_edge(points)


def test_a_poor_start_does_not_hide_the_natural_scale():
    assert decades_off(run(LineSearch({"lr": LogRange(1e-6, 0.05)}, 6), bowl(0.1)), 0.1) < 0.2


@pytest.mark.parametrize("best", [1e-11, 1e5])
def test_walks_on_at_an_edge_and_says_when_still_there(best):
    search = LineSearch({"lr": LogRange(1e-3, 1e-3)}, 6)
    points = run(search, bowl(best))
    assert best_of(points) == points[-1]
    assert decades_off(points, 1e-3) > 3
    assert search.at_edge(points) == ["lr"]


def test_a_plateau_is_no_edge():
    search = LineSearch({"lr": LogRange(1e-3, 1e-3)}, 6)
    assert not search.at_edge(run(search, lambda lr: max(3e-3 - lr, 0)))


def test_divergence_is_a_bad_point_and_it_walks_down_from_it():
    search = LineSearch({"lr": LogRange(1e-3, 1e-3)}, 8)
    points = run(search, bowl(5e-6, diverges_above=2e-5))
    assert [point.loss for point in points[:4]] == [None] * 4
    assert decades_off(points, 5e-6) < 0.3


@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_further_options_are_tuned_at_a_good_lr(decay):
    dimensions = {
        "lr": LogRange(1e-3, 1e-3),
        "decay": LogRange(0.01, 0.01, 10.0, allows_zero=True),
        "kind": Listed(("a", "b", "c")),
    }
    wanted, search = decay, LineSearch(dimensions, 12)
    points = run(
        search, lambda lr, decay, kind: bowl(1e-2)(lr) + abs(decay - wanted) + (kind != "c")
    )
    assert len(points) == 12
    assert best_of(points).options == {"lr": 0.01, "decay": decay, "kind": "c"}
    assert not search.at_edge(points)
