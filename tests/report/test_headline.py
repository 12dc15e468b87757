"""What the report claims: its headline, its tiles, and the figures behind its charts."""

import pytest
from support.results import cell, read, repeats, result, write

from optlab.report.advice import report_advice
from optlab.report.chart_data import chart_records
from optlab.report.charts import standalone_specs
from optlab.report.headline import headline, tiles


def advice_on(folder, trials, target_loss=None, **fields):
    [group] = read(write(folder, trials, **fields), target_loss=target_loss).groups
    return report_advice(group)


def records(advice):
    cells = chart_records(advice.group, advice.group.entries, 1)["cells"]
    return {record["label"]: record for record in cells}


def for_ten_seconds(label, step_seconds):
    return cell(label).with_train(seconds=10.0, steps=round(10 / step_seconds))


def test_the_headline_and_the_first_tile_give_the_same_time(tmp_path):
    trials = repeats(cell("a"), seconds=0.02) + repeats(cell("b"))
    advice = advice_on(tmp_path, trials + repeats(cell("c"), seconds=0.001, emulated=True))
    assert headline(advice) == (
        "Without tuning and apart from 1 emulated cell, b reaches the baseline's final loss "
        "(2.100) first, in 1.00 s against 2.00 s."
    )
    first = tiles(advice)[0]
    assert (first.title, first.value, first.label) == ("First to a loss of 2.100", "1.00 s", "b")


def test_the_first_to_the_target_does_not_hide_a_cell_that_ends_lower(tmp_path):
    advice = advice_on(tmp_path, [result(cell("a")), result(cell("b"), loss=1.5, seconds=0.1)])
    assert headline(advice) == (
        "Without tuning and on one seed, a (the baseline) reaches its final loss of 2.000 first, "
        "in 1.00 s, but b ends at a lower loss (1.500)."
    )
    assert [tile.value for tile in tiles(advice)[:2]] == ["1.00 s", "1.500"]


def test_unequal_seeds_are_quoted_on_those_that_ranked_them(tmp_path):
    trials = repeats(for_ten_seconds("a", 0.1), [2.0, 2.0], 0.1)
    trials += repeats(for_ten_seconds("b", 0.2), [1.0, 1.0, 7.0], 0.2)
    advice = advice_on(tmp_path, trials)
    assert headline(advice) == (
        "Without tuning and on the 2 seeds that the cells share, b reaches the lowest loss in "
        "10.0 s of training, 1.000 against 2.000 for a."
    )
    assert tiles(advice)[0].value == "1.000"


@pytest.mark.parametrize(
    ("other", "ending"),
    [
        ([2.0, 2.1, 2.2], ", but b does about as well."),
        ([1.9, 2.1, 2.4], ", but b could still win."),
        ([3.0, 3.1, 3.2], "in 10.0 s of training, 2.100."),
    ],
)
def test_the_headline_holds_its_own_doubt(tmp_path, other, ending):
    a, b = (for_ten_seconds(label, 0.1) for label in "ab")
    advice = advice_on(tmp_path, repeats(a, seconds=0.1) + repeats(b, other, 0.1))
    assert headline(advice).endswith(ending)


def test_one_cell_wins_nothing_and_an_untrained_target_ranks_nothing(tmp_path):
    advice = advice_on(tmp_path / "one", [result(cell("a"), curve=[4, 2, 3])])
    assert headline(advice) == (
        "a ends at a loss of 3.000 and takes 10.0 ms a step, "
        "but its loss rises again after step 50."
    )
    advice = advice_on(tmp_path / "two", [result(cell("a")), result(cell("b"))], target_loss=9.0)
    assert "nothing is ranked" in headline(advice)
    assert not any(tile.title.startswith("First") for tile in tiles(advice))


def test_at_equal_time_the_gap_compares_equal_shares_of_the_budget_seed_by_seed(tmp_path):
    a, b = for_ten_seconds("a", 0.1), for_ten_seconds("b", 0.25)
    trials = [result(a, seed, curve=[9, 4 + seed, 2 + seed], seconds=0.1) for seed in (0, 1, 2)]
    for seed, last in ((0, 1.5), (1, 2.9)):
        curve = [9, 6, 4.5 + seed, 3.25 + seed, last]
        trials.append(
            result(b, seed, curve=curve, seconds=0.25, figures={"compile_cold_seconds": 7})
        )
    advice = advice_on(tmp_path, trials)
    own = records(advice)["b"]
    assert own["gap_at"] == [0.5, 0.75, 1]
    assert own["gap_mean"] == pytest.approx([0.5, 0.25, own["loss_gap"]])
    assert (own["gap_low"][-1], own["gap_high"][-1]) == pytest.approx((-0.5, -0.1))
    assert own["start"] == 0  # as the budget leaves compiling out
    names = standalone_specs(advice.group).keys()
    assert "gap-budget" in names
    assert not names & {"gap-steps", "pareto-speed"}


def test_the_lr_line_takes_no_credit_for_another_option(tmp_path):
    one = cell("a")
    tried = [(1e-4, 0, 2.6), (1e-3, 0, 2.5), (1e-2, 0, 50.0), (1e-3, 0.1, 2.0)]
    points = [({"lr": lr, "weight_decay": decay}, loss) for lr, decay, loss in tried]
    tuning = {"group": one.group, "optimizer": "a", "cells": [one.id], "at_edge": False}
    tuning |= {"points": points, "best": points[-1][0]}
    trials = records(advice_on(tmp_path, repeats(one), tunings=[tuning]))["a"]["trials"]
    assert [trial["loss"] for trial in trials if trial["joined"]] == [2.6, 2.5, None]
    assert [trial["loss"] for trial in trials if trial["chosen"]] == [2.0]
