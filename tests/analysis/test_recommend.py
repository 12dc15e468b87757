import pytest
from support.results import cell, read, repeats, result, write

from optlab.analysis.recommend import recommend
from optlab.analysis.units import as_bytes, as_seconds, read_bytes, read_share
from optlab.errors import InputError

GB = 10**9


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    def three(label, loss, seconds, peak, **more):
        return repeats(cell(label), [loss - 0.001, loss, loss + 0.001], seconds, peak=peak, **more)

    trials = [
        *three("big", 1.5, 0.02, 40 * GB),
        *three("slow", 2.0, 0.03, 20 * GB),
        *three("quick", 2.005, 0.01, 20 * GB),
        *three("twin", 2.005, 0.0101, 22 * GB),
        *three("poor", 3.0, 0.005, 5 * GB),
        *three("emulated", 2.0, 0.001, 4 * GB, emulated=True),
        *three("broken", 0.1, 0.001, GB, status="inactive", reason="fp32 ran"),
    ]
    return read(write(tmp_path_factory.mktemp("results"), trials)).groups[0]


def test_the_winner_reaches_the_target_soonest_within_the_budget(group):
    advice = recommend(group, memory_bytes=24 * GB, target_loss=2.01)
    assert (advice.winner.label, [tie.label for tie in advice.ties]) == ("quick", ["twin"])
    assert advice.row(advice.winner)["seconds_to_target"] == pytest.approx(1.0)
    assert {entry.label: why for entry, why in advice.lost.items()} == {
        "slow": "takes 3.00 s to reach the target, against 1.00 s",
        "big": "needs 40.0 GB, which is 16.0 GB over the budget",
        "emulated": "this hardware emulates its precision, so its speed is not ranked",
        "broken": "inactive: 3 of 3 seeds: fp32 ran",
    }
    assert [*advice.open.values()] == [
        "never reached 2.010; its best loss was 3.000, but it had only 500 ms, "
        "and quick took 1.00 s"
    ]


def test_the_target_is_the_baselines_loss_unless_nothing_that_fits_reaches_it(group):
    assert recommend(group).target_loss == pytest.approx(1.5)
    assert recommend(group, memory_bytes=24 * GB).target_loss == pytest.approx(2.0)


@pytest.mark.parametrize(
    ("options", "winner"),
    [
        ({}, "big"),
        ({"memory_bytes": 40 * GB}, "big"),
        ({"target_loss": 3.6}, "poor"),
        ({"objective": "loss"}, "big"),
        ({"objective": "throughput"}, "poor"),
        ({"objective": "throughput", "target_loss": 2.1}, "quick"),
        ({"objective": "memory"}, "emulated"),
        ({"objective": "memory", "target_loss": 1.9}, "big"),
    ],
)
def test_objectives_and_targets_choose_their_own_winners(group, options, winner):
    advice = recommend(group, **options)
    assert advice.winner.label == winner
    assert {advice.winner, *advice.ties, *advice.open, *advice.lost} == set(group.entries)


def test_emulated_cells_win_on_steps_only_when_nothing_else_can(group):
    advice = recommend(group, memory_bytes=4 * GB)
    assert advice.winner.label == "emulated"
    assert "steps decide" in advice.notes[0]


def test_no_winner_says_why(group):
    nothing = recommend(group, memory_bytes=GB)
    assert nothing.winner is None
    assert nothing.verdict == "Nothing fits in 1.00 GB. The least is 4.00 GB, for emulated."
    assert recommend(group, target_loss=1.0).verdict == "No cell reaches a loss of 1.000."


def test_a_lead_inside_the_variance_of_seeds_decides_nothing(tmp_path):
    trials = [*repeats(cell("a"), [2.0, 2.4, 2.1]), *repeats(cell("b"), [2.3, 2.1, 2.4])]
    advice = recommend(read(write(tmp_path, trials)).groups[0], "loss")
    assert (advice.winner.label, advice.ties[0].label) == ("a", "b")
    for each in (advice, recommend(advice.group)):
        assert (each.decided, [entry.label for entry in each.open], each.lost) == (False, ["b"], {})


def test_without_a_loss_the_fastest_wins(tmp_path):
    cells = [(cell("a", measure="inference"), 0.02), (cell("b", measure="inference"), 0.01)]
    write(tmp_path, [result(one, loss=None, seconds=seconds) for one, seconds in cells])
    assert recommend(read(tmp_path).groups[0]).verdict == "b is the fastest: 10.0 ms a step."


@pytest.mark.parametrize(
    ("text", "size"),
    [("24GB", 24 * GB), ("24 gib", 24 * 2**30), ("1.5g", 1.5 * GB), ("1B", 1), ("2e9", 2 * GB)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert read_bytes(text, "--memory") == size


@pytest.mark.parametrize("text", ["24", "lots", "", "-1GB", "0", "nanGB", "1,5GB", "1e308TB"])
def test_other_sizes_are_refused(text):
    with pytest.raises(InputError, match="--memory"):
        read_bytes(text, "--memory")


def test_a_bare_percentage_is_not_guessed_at():
    assert read_share("5%", "--x") == read_share("0.05", "--x") == 0.05
    with pytest.raises(InputError, match="Write 5%"):
        read_share("5", "--x")


def test_rounding_up_moves_to_the_next_unit():
    assert (as_bytes(999_600), as_seconds(0.9996), as_seconds(0.09996)) == (
        "1.00 MB",
        "1.00 s",
        "100 ms",
    )


def test_a_target_that_the_untrained_model_meets_is_called_out(tmp_path):
    [group] = read(write(tmp_path, [result(cell(), curve=[4, 3, 2.5, 2.2, 2])])).groups
    assert "ranks nothing" in recommend(group, target_loss=4).verdict
    assert "ranks nothing" not in recommend(group, target_loss=3).verdict
