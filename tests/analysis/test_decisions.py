"""What `recommend` concludes from planted results, and when it declines to."""

import json
import re
import shlex

import pytest
from support.results import cell, read, repeats, result, rows, write

from optlab.analysis.recommend import recommend
from optlab.errors import InputError
from optlab.report.advice import advice_as_data
from optlab.report.formats import render
from optlab.schema.result import Series
from optlab.schema.settings import MinEffect
from optlab.schema.trial import Setting


def near(loss):
    return [loss * 0.9999, loss, loss * 1.0001]


def advise(folder, trials, *arguments, **options):
    return recommend(read(write(folder, trials)).groups[0], *arguments, **options)


def labels(entries):
    return [entry.label for entry in entries]


def overrides(advice):
    return [word for word in shlex.split(advice.next) if "=" in word]


def for_seconds(label, steps, **train):
    return cell(label).with_train(seconds=1.0, steps=steps, **train)


def test_a_slightly_lower_loss_at_ten_times_the_cost_does_not_win(tmp_path):
    trials = [*repeats(cell("fast"), near(2.0)), *repeats(cell("slow"), near(1.98), 0.1)]
    advice = advise(tmp_path, trials)
    assert (advice.winner.label, advice.decided, advice.next) == ("fast", True, None)
    # slow ends its fourth fifth at 1.98 + 2.02 / 125, which is below 2.
    assert rows(tmp_path)["slow"]["time_to_target_ratio"] == pytest.approx(8)
    assert "understates a cell: slow" in advice.notes[0]


@pytest.mark.parametrize(("seconds", "decided"), [(0.01, False), (0.11, True)])
def test_a_cell_that_missed_the_target_in_less_time_has_not_lost(tmp_path, seconds, decided):
    trials = [*repeats(cell("slow"), near(2.0), 0.1), *repeats(cell("b"), near(2.5), seconds)]
    data = advice_as_data(advice := advise(tmp_path, trials))
    assert (data["decided"], len(data["open"]), len(data["lost"])) == (
        decided,
        not decided,
        decided,
    )
    assert advice.verdict.startswith("slow reaches" if decided else "Not decided")
    assert decided or overrides(advice) == ["train.seconds=10"]


def test_equal_time_is_asked_with_compile_time_where_a_cell_compiles(tmp_path):
    compiled = repeats(cell("a"), near(2.0), figures={"compile_cold_seconds": 30.0})
    advice = advise(tmp_path, [*compiled, *repeats(cell("b"), near(2.5))])
    assert overrides(advice) == ["train.seconds=31", "train.count_compile=true"]


def test_a_short_run_is_not_open_beside_a_longer_run_of_the_same_cell(tmp_path):
    def steps(count):
        varied = {"steps": Setting(label=f"steps={count}", first=count == 400)}
        return cell(steps=count).replace(label=str(count), varied=varied)

    advice = advise(tmp_path, [*repeats(steps(400), near(2.0)), *repeats(steps(100), near(2.5))])
    assert (advice.decided, labels(advice.lost)) == (True, ["100"])


def test_a_crossing_between_evaluations_leaves_the_order_open(tmp_path):
    # b is seen below 2 at 2.5 s, and on a straight line crosses at 1.7 s. a takes 2 s.
    a = repeats(cell("a"), seconds=0.02, curve=[4, 3, 2])
    advice = advise(tmp_path, [*a, *repeats(cell("b"), seconds=0.05, curve=[4, 1, 0.9])])
    assert (labels(advice.open), overrides(advice)) == (["b"], ["train.eval_every=10"])


def test_a_baseline_that_learns_nothing_sets_no_target(tmp_path):
    advice = advise(tmp_path, [*repeats(cell("a"), near(5.0)), *repeats(cell("b"), near(2.0))])
    assert (advice.winner.label, advice.target_loss) == ("b", pytest.approx(2.0))


@pytest.mark.parametrize("counted", [False, True])
def test_under_equal_time_the_lowest_loss_wins(tmp_path, counted):
    # b gets to a's loss first, and c ends lowest.
    trials = [
        *repeats(for_seconds("a", 100, count_compile=counted), curve=[4, 3, 2.5]),
        *repeats(for_seconds("b", 200, count_compile=counted), seconds=0.005, curve=[4, 2.3, 2.2]),
        *repeats(for_seconds("c", 20, count_compile=counted), seconds=0.05, curve=[4, 3, 2.0]),
    ]
    advice = advise(tmp_path, trials)
    assert (advice.verdict, advice.decided) == (
        "c ends at the lowest loss in equal time (1.00 s): 2.000.",
        True,
    )
    assert "| steps |" in render(read(tmp_path), "markdown")
    said = f"Compile time is {'counted' if counted else 'not counted'}"
    assert all(said in render(read(tmp_path), form) for form in ("table", "markdown"))


def test_a_cell_that_fell_far_short_of_equal_time_has_not_lost(tmp_path):
    trials = [*repeats(for_seconds("a", 100), near(2.0)), *repeats(for_seconds("b", 50), near(2.5))]
    advice = advise(tmp_path, trials)
    assert (labels(advice.open), f"--out {tmp_path}-again" in advice.next) == (["b"], True)


@pytest.mark.parametrize("objective", ["time", "loss"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("a_seeds", "b_seeds"), [(5, 3), (3, 5)])
def test_seeds_that_one_cell_lacks_change_no_ranking(tmp_path, objective, order, a_seeds, b_seeds):
    later = [1.5, 1.6] if a_seeds > b_seeds else [0.2, 0.3]
    a = [1.0, 1.1, 1.05, *later]
    both = [repeats(cell("a"), a[:a_seeds]), repeats(cell("b"), [x + 0.1 for x in a[:b_seeds]])]
    advice = advise(tmp_path, [trial for each in both[::order] for trial in each], objective)
    assert (advice.winner.label, advice.decided) == ("a", True)
    assert "Ranked on the 3 seeds" in advice.notes[0]


def test_a_late_cell_with_one_seed_does_not_cost_the_others_theirs(tmp_path):
    a, b = [2.0, 2.5, 2.5, 2.5, 2.5, 2.5], [2.01, 2.0, 2.0, 2.0, 2.0, 2.0]
    trials = [*repeats(cell("a"), a), *repeats(cell("b"), b), result(cell("late"), loss=3.5)]
    advice = advise(tmp_path, trials, "loss")
    assert (advice.winner.label, labels(advice.lost)) == ("b", ["a", "late"])


def test_cells_without_a_shared_seed_are_not_ranked(tmp_path):
    other = [result(cell("b"), seed, loss=1.0) for seed in (7, 8)]
    write(tmp_path, other)
    advice = advise(tmp_path, repeats(cell("a")), "loss")
    assert (advice.decided, labels(advice.open)) == (False, ["b"])
    assert overrides(advice) == ["seeds=[0,1,2,7,8]"] * 2


def test_cells_that_read_different_data_are_neither_compared_nor_ranked(tmp_path):
    before = repeats(cell("b"), near(1.0), inputs={"data.csv": "old"})
    advice = advise(tmp_path, [*repeats(cell("a"), inputs={"data.csv": "new"}), *before], "loss")
    assert (advice.winner.label, advice.decided) == ("a", False)
    assert "data.csv changed" in advice.open[advice.group.entries[1]]
    assert [rows(tmp_path)["b"][key] for key in ("loss_gap", "loss_call", "speedup")] == [None] * 3


def test_a_cells_seeds_are_not_averaged_over_different_data(tmp_path):
    trials = [result(cell("a"), s, loss=x, inputs={"d": str(x)}) for s, x in enumerate([9.0, 2.0])]
    assert rows(write(tmp_path, trials))["a"]["val_loss"] == 2.0


def test_a_cell_that_has_not_run_could_still_win(tmp_path):
    write(tmp_path, repeats(cell("a")), cells=[cell("a"), cell("b")])
    data = advice_as_data(recommend(read(tmp_path).groups[0]))
    assert (data["decided"], data["open"][0]["why"]) == (False, "has not run yet")


@pytest.mark.parametrize(
    ("losses", "decided"),
    [([2.02], False), ([3.0], True), ([2.5, 4.0, 30.0], True), ([1.9, 2.5, 2.3], False)],
)
def test_few_seeds_decide_only_when_every_one_is_far_behind(tmp_path, losses, decided):
    trials = [*repeats(cell("a"), [2.0] * len(losses)), *repeats(cell("b"), losses)]
    advice = advise(tmp_path, trials, "loss")
    assert (advice.decided, advice.next is None) == (decided, decided)


def test_a_winner_past_its_best_is_told_where_to_stop(tmp_path):
    overfits = repeats(cell("b"), curve=[4, 1.0, 0.8, 1.5, 2.5, 3.0])
    advice = advise(tmp_path, [*repeats(cell("a"), near(2.0)), *overfits])
    assert (advice.winner.label, advice.stop_step) == ("b", 40)
    assert "from 0.800 at step 40 to 3.000" in advice.verdict
    found = rows(tmp_path)
    assert (found["b"]["best_val_loss"], found["b"]["best_step"]) == (pytest.approx(0.8), 40)
    assert (found["a"]["best_val_loss"], found["a"]["best_step"]) == (found["a"]["val_loss"], 100)
    by_loss = recommend(advice.group, "loss")
    assert (by_loss.winner.label, by_loss.stop_step) == ("a", None)
    assert by_loss.notes[0].endswith("lower than the winner ever is: b.")


def with_metric(label, name, values):
    trials = repeats(cell(label), metrics={name: values[-1]})
    curve = {f"val_{name}": Series(steps=[0, 50, 100], values=values)}
    return [trial.model_copy(update={"curves": trial.curves | curve}) for trial in trials]


@pytest.mark.parametrize(
    ("name", "objective", "start", "winner"),
    [
        ("accuracy", "accuracy", 0.7, "high"),
        ("top5_acc", "top5_acc", 0.7, "high"),
        ("word_error_rate", "word_error_rate", 0.7, "low"),
        ("quality", "quality", 0.1, "high"),
        ("quality", "quality", 2.0, "low"),
        ("neg_mse", "neg_mse", 0.1, "high"),
        ("accuracy", "min:accuracy", 0.1, "low"),
        ("steps", "max:metric_steps", 0.1, "high"),
        ("time", "max:time", 0.1, "high"),
    ],
)
def test_a_metric_is_ranked_in_its_own_direction(tmp_path, name, objective, start, winner):
    trials = [
        *with_metric("low", name, [start, 0.6, 0.6]),
        *with_metric("high", name, [start, 0.8, 0.8]),
    ]
    advice = advise(tmp_path, trials, objective)
    assert (advice.winner.label, advice.decided) == (winner, True)


def test_a_metric_of_unknown_direction_or_name_is_refused(tmp_path):
    trials = [*with_metric("a", "z", [1, 2, 2]), *with_metric("b", "z", [1, 0, 0])]
    with pytest.raises(InputError, match="Write max:z or min:z"):
        advise(tmp_path, trials, "z")
    with pytest.raises(InputError, match=r"no cell has a metric 'los'.*loss"):
        recommend(read(tmp_path).groups[0], "los")


def test_a_metric_has_its_own_best_step(tmp_path):
    assert advise(tmp_path, with_metric("a", "f1", [0.1, 0.9, 0.7]), "f1").stop_step == 50


@pytest.mark.parametrize("scale", [1e-5, 2, 400, -3])
def test_the_default_min_effect_suits_a_loss_of_any_size(tmp_path, scale):
    shares = {"a": 0, "same": 0.002, "worse": 0.02, "better": -0.02}
    trials = [
        trial
        for label, share in shares.items()
        for trial in repeats(cell(label), near(scale + share * abs(scale)))
    ]
    found = rows(write(tmp_path, trials))
    assert [row["loss_call"] for row in found.values()] == ["baseline", "same", "worse", "better"]
    assert found["same"]["loss_vs_baseline"] == "tie"
    assert "+0.000 worse" not in render(read(tmp_path), "table")


@pytest.mark.parametrize(("effect", "call"), [(0.05, "worse"), ("5%", "same"), (" 1 % ", "worse")])
def test_min_effect_is_a_difference_or_a_share(tmp_path, effect, call):
    trials = [*repeats(cell("a"), near(10)), *repeats(cell("b"), near(10.2))]
    write(tmp_path, trials, min_effect=MinEffect(loss=effect))
    assert rows(tmp_path)["b"]["loss_call"] == call


@pytest.mark.parametrize("effect", ["-1%", "%", "x%", "nan%", -0.1, True, None])
def test_other_values_of_min_effect_are_refused(effect):
    with pytest.raises(ValueError, match="must be"):
        MinEffect(loss=effect)


@pytest.mark.parametrize(
    ("version", "stored", "call"), [(1, 0.01, "worse"), (1, 0.02, "same"), (2, 0.01, "same")]
)
def test_only_format_1s_default_min_effect_becomes_relative(tmp_path, version, stored, call):
    write(tmp_path, [*repeats(cell("a"), near(1e-5)), *repeats(cell("b"), near(1e-3))])
    [path] = (tmp_path / "runs").iterdir()
    older = {"format": version, "min_effect": {"loss": stored, "speed": 0.02}}
    path.write_text(json.dumps(json.loads(path.read_text()) | older))
    assert rows(tmp_path)["b"]["loss_call"] == call


@pytest.mark.parametrize("form", ["table", "markdown", "html"])
def test_people_read_same_or_unclear_with_the_seeds_needed(tmp_path, form):
    trials = [*repeats(cell("a")), *repeats(cell("twin")), *repeats(cell("b"), [2.0, 2.3, 2.3])]
    text = render(read(write(tmp_path, trials)), form).partition("<script")[0]
    seeds = rows(tmp_path)["b"]["loss_seeds_needed"]
    assert all(words in text for words in ("0 same", "0 unclear", f"about {seeds} for b"))
    assert not re.search(r"\bti(e|es|ed)\b", text)


def test_a_near_miss_asks_for_half_as_many_seeds_again(tmp_path):
    b = [2.0 + 0.025 * (-1) ** seed + 0.001 for seed in range(20)]
    advice = advise(tmp_path, [*repeats(cell("a"), [2.0] * 20), *repeats(cell("b"), b)], "loss")
    assert len(json.loads(overrides(advice)[0].partition("=")[2])) >= 30


def test_a_conflict_between_the_mean_curve_and_the_seeds_goes_to_equal_time(tmp_path):
    # Each seed of b dips below the target early, but at a step of its own.
    curves = [[4, *(1.9 if i == s % 3 else 3 for i in range(8)), 3, 2] for s in range(12)]
    b = [result(cell("b"), s, seconds=0.011, curve=curve) for s, curve in enumerate(curves)]
    advice = advise(tmp_path, [*repeats(cell("a"), [2.0] * 12), *b])
    assert (labels(advice.open), overrides(advice)) == (["b"], ["train.seconds=1"])


@pytest.mark.parametrize(("steps", "decided"), [((125, 100), False), ((114, 90), True)])
def test_a_winner_that_overran_equal_time_has_not_won(tmp_path, steps, decided):
    a, b = (for_seconds(label, count) for label, count in zip("ab", steps, strict=True))
    assert advise(tmp_path, [*repeats(a, near(2.0)), *repeats(b, near(2.2))]).decided == decided


@pytest.mark.parametrize(
    ("steps", "end", "call"), [(112, 1.95, "unclear"), (112, 1.9, "better"), (89, 1.95, "better")]
)
def test_a_lead_that_extra_time_could_explain_is_not_called(tmp_path, steps, end, call):
    """The baseline's loss falls by 0.4 as its time doubles, so by 0.065 in 12% more."""
    a, b = for_seconds("a", 100), for_seconds("b", steps)
    trials = [*repeats(a, curve=[4, 2.4, 2.0]), *repeats(b, curve=[4, 2.4, end])]
    advice = advise(tmp_path, trials, "loss")
    assert rows(tmp_path)["b"]["loss_call"] == call
    assert (advice.winner.label, advice.decided) == ("b", call == "better")


@pytest.mark.parametrize(("scatter", "call"), [(0.0, "better"), (0.1, "unclear")])
def test_a_lead_from_more_steps_is_called_only_if_the_speed_is_known(tmp_path, scatter, call):
    b = [
        result(
            for_seconds("b", 112), seed, seconds=(1 + side * scatter) / 112, curve=[4, 2.4, 1.95]
        )
        for seed, side in enumerate((-1, 0, 1))
    ]
    write(tmp_path, [*repeats(for_seconds("a", 100), curve=[4, 2.4, 2.0]), *b])
    assert rows(tmp_path)["b"]["loss_call"] == call


@pytest.mark.parametrize("from_outside", [True, False])
def test_a_cell_whose_trial_was_interrupted_has_not_lost(tmp_path, from_outside):
    cut = result(cell("b"), 2, status="crashed", stopped_from_outside=from_outside)
    advice = advise(tmp_path, [*repeats(cell("a")), *repeats(cell("b"), [1.0, 1.1]), cut])
    assert (advice.winner.label, advice.decided) == ("a", not from_outside)
    assert (labels(advice.open), labels(advice.lost)) == (
        ["b"] * from_outside,
        ["b"] * advice.decided,
    )
    assert advice.decided or overrides(advice) == []
    assert ("but b could still win" in render(read(tmp_path), "html")) == from_outside
