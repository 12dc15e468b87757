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


def test_pooling_survives_one_cell_that_is_three_times_noisier():
    assert false_alarms(8, 3, pool=True, scales=[1] * 7 + [3], suites=2000) <= 0.06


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
