"""The intervals against scipy, and their error rates in seeded simulations."""

import numpy as np
import pytest
from scipy import stats

from optlab.analysis.intervals import Gap, paired_gap, pooled_variance


def called_different(table, pool=False):
    """Whether each later row of a cells-by-seeds table is told from the first."""
    baseline, *others = cells = [dict(enumerate(row)) for row in table.tolist()]
    pooled = pooled_variance(cells) if pool else None
    gaps = [paired_gap(cell, baseline, len(others), pooled) for cell in others]
    return [gap.call(0) in ("better", "worse") for gap in gaps]


def false_alarms(cells, seeds, pool=False, scales=1.0, suites=5000):
    rng = np.random.default_rng(0)
    shared = 3 * rng.normal(size=(suites, 1, seeds))
    tables = shared + rng.normal(size=(suites, cells, seeds)) * np.reshape(scales, (-1, 1))
    return np.mean([any(called_different(table, pool)) for table in tables])


def power(comparisons, seeds, gap=3.0, suites=5000):
    tables = np.random.default_rng(1).normal(size=(suites, 2, seeds)).tolist()
    pairs = ((dict(enumerate(x + gap for x in a)), dict(enumerate(b))) for a, b in tables)
    return np.mean([paired_gap(a, b, comparisons).call(0) == "worse" for a, b in pairs])


def exact_power(comparisons, seeds, gap=3.0):
    critical = stats.t.isf((1 - 0.95 ** (1 / comparisons)) / 2, seeds - 1)
    return stats.nct.sf(critical, seeds - 1, gap * (seeds / 2) ** 0.5)


def test_one_comparison_is_scipys_paired_interval():
    a, b = [2.74, 2.94, 2.81, 2.77], [2.51, 2.66, 2.60, 2.50]
    gap = paired_gap(dict(enumerate(a)), dict(enumerate(b)), 1)
    assert gap.bounds == pytest.approx(tuple(stats.ttest_rel(a, b).confidence_interval()))


@pytest.mark.parametrize(("cells", "seeds"), [(2, 5), (8, 3)])
def test_equal_losses_are_called_different_in_at_most_6_percent_of_suites(cells, seeds):
    assert 0.03 < false_alarms(cells, seeds) <= 0.06


@pytest.mark.parametrize(("cells", "seeds"), [(3, 2), (8, 3)])
def test_equal_speeds_are_called_different_in_at_most_6_percent_of_suites(cells, seeds):
    assert false_alarms(cells, seeds, pool=True) <= 0.06


UNEQUAL = {
    "one of 3 cells 10 times noisier, 2 seeds": ([1, 1, 10], 2),
    "one of 8 cells 10 times noisier, 2 seeds": ([1] * 7 + [10], 2),
    "one of 8 cells 10 times noisier, 3 seeds": ([1] * 7 + [10], 3),
    "the baseline 10 times noisier, 3 seeds": ([10, 1, 1, 1], 3),
    "deviations from 1 to 30, 5 seeds": ([3, 1, 2, 8, 30], 5),
}


def false_sames(scales, seeds, pool, suites):
    """Suites with any `same`, though every true gap is just beyond a min_effect of 40."""
    tables = np.random.default_rng(2).normal(size=(suites, len(scales), seeds))
    tables = tables * np.reshape(scales, (-1, 1))
    tables[:, 1:] += 40.001
    wrong = 0
    for table in tables.tolist():
        baseline, *others = cells = [dict(enumerate(row)) for row in table]
        pooled = pooled_variance(cells) if pool else None
        wrong += any(
            paired_gap(c, baseline, len(others), pooled).call(40) == "same" for c in others
        )
    return wrong / suites


@pytest.mark.parametrize("pool", [False, True], ids=["loss", "speed"])
@pytest.mark.parametrize("case", UNEQUAL)
def test_false_calls_stay_under_6_percent_with_unequal_variances(case, pool):
    scales, seeds = UNEQUAL[case]
    assert false_alarms(len(scales), seeds, pool, scales, suites=4000) < 0.06
    assert false_sames(scales, seeds, pool, suites=1000) < 0.06


@pytest.mark.parametrize(("true_gap", "call"), [(1.0, "worse"), (0.0, "same")])
def test_the_seeds_asked_for_settle_about_four_in_five(true_gap, call):
    needed = Gap(true_gap, 9.0, seeds=3, deviation=1.0).seeds_to_call(0.5)
    tables = np.random.default_rng(3).normal(true_gap, 1.0, size=(500, needed)).tolist()
    zeros = dict.fromkeys(range(needed), 0.0)
    calls = [paired_gap(dict(enumerate(gaps)), zeros, 1).call(0.5) for gaps in tables]
    # Both ends of the interval must fit for `same`, and the number allows for one.
    assert (0.7 if call == "worse" else 0.55) < calls.count(call) / 500 < 0.9


def test_a_gap_of_three_deviations_is_found_in_90_percent_with_five_seeds():
    assert power(1, 5) >= 0.9


def test_power_with_more_comparisons_follows_the_noncentral_t():
    assert power(7, 5) == pytest.approx(exact_power(7, 5), abs=0.02)


def test_only_shared_seeds_are_paired():
    assert paired_gap({0: 1.0, 1: 9.0}, {0: 3.0, 2: 0.0}, 1) == Gap(-2.0, None)
    assert paired_gap({0: 1.0}, {1: 1.0}, 1) is None


@pytest.mark.parametrize(
    ("gap", "call"),
    [
        (Gap(0.0, 0.0), "same"),
        (Gap(0.009, 0.0), "same"),
        (Gap(0.009, 0.002), "unclear"),
        (Gap(0.0, 0.011), "unclear"),
        (Gap(0.5, 0.6), "unclear"),
        (Gap(0.02, 0.0), "worse"),
        (Gap(-0.5, 0.4), "better"),
        (Gap(5.0, None), None),
    ],
)
def test_a_call_needs_both_significance_and_size(gap, call):
    assert gap.call(0.01) == call
