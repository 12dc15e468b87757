"""The figures of a row, and the caveats beside them."""

import pytest
from support.results import cell, read, repeats, result, rows, write

import optlab
from optlab.schema.settings import MinEffect


def test_a_row_averages_seeds_and_takes_the_most_memory(tmp_path):
    trials = [
        result(cell(), 0, loss=2.0, seconds=0.01, peak=800, figures={"skipped_steps": 1}),
        result(cell(), 1, loss=3.0, seconds=0.04, peak=1600, figures={"skipped_steps": 2}),
    ]
    [row] = read(write(tmp_path, trials)).rows
    expected = {"val_loss": 2.5, "step_seconds": 0.02, "samples_per_second": 800, "lr": 0.001}
    expected |= {"peak_bytes": 1600, "state_bytes": 400, "skipped_steps": 1.5}
    expected |= {"val_loss_std": 0.5**0.5}
    assert {key: row[key] for key in expected} == pytest.approx(expected)
    assert (row["optimizer"], row["precision"], row["workload"]) == ("adamw", "fp32", "gpt")


def test_figures_become_keys_of_every_row_and_overwrite_none(tmp_path):
    own = result(cell("a"), metrics={"f1": 0.5, "status": 7.0}, figures={"new_share": 0.25})
    found = rows(write(tmp_path, [own, result(cell("b"))]))
    keys = ("f1", "new_share", "metric_status", "status")
    assert [found["a"][key] for key in keys] == [0.5, 0.25, 7.0, "ok"]
    assert [found["b"][key] for key in keys] == [None, None, None, "ok"]


def test_one_failed_seed_fails_the_cell_and_leaves_it_no_loss(tmp_path):
    failed = result(cell("b"), 2, loss=None, status="diverged", reason="NaN at step 3")
    write(tmp_path, [*repeats(cell("a")), *repeats(cell("b"), [1.0, 1.0]), failed])
    row = rows(tmp_path)["b"]
    assert (row["status"], row["reason"]) == ("diverged", "1 of 3 seeds: NaN at step 3")
    assert row["val_loss"] is row["step_seconds"] is row["loss_vs_baseline"] is None


def test_a_diverged_cell_shows_no_accuracy_of_its_surviving_seeds(tmp_path):
    failed = result(cell("b"), 2, loss=None, status="diverged", figures={"skipped_steps": 50})
    good = {"metrics": {"accuracy": 0.9}, "figures": {"skipped_steps": 0}}
    write(tmp_path, [*repeats(cell("a"), **good), *repeats(cell("b"), [1.0, 1.0], **good), failed])
    found = rows(tmp_path)
    assert (found["a"]["accuracy"], found["b"]["accuracy"]) == (0.9, None)
    assert found["b"]["skipped_steps"] == 50


def test_a_compile_from_the_ordinary_cache_counts_towards_the_target(tmp_path):
    figures = {"compile_warm_seconds": 7.0}
    write(tmp_path, [result(cell(compile="inductor"), curve=[4, 3, 2], figures=figures)])
    assert rows(tmp_path)["adamw"]["seconds_to_target"] == pytest.approx(7 + 100 * 0.01)


def test_trial_rows_hold_every_loss(tmp_path):
    losses = [float(step) for step in range(999)] + [None]
    write(tmp_path, [result(cell(steps=1000), 7, losses=losses)])
    [trial] = optlab.load(str(tmp_path), trials=True).to_dict("records")
    assert (trial["seed"], trial["losses"]) == (7, losses)


def test_pairing_finds_a_small_gap_under_large_differences_between_seeds(tmp_path):
    losses = {
        "base": [2.0, 3.0, 4.0],
        "better": [1.95, 2.951, 3.949],
        "worse": [2.05, 3.051, 4.049],
        "same": [2.0, 3.0, 4.0],
        "tiny": [2.005, 3.005, 4.005],
        "erratic": [1.0, 3.1, 3.5],
    }
    write(tmp_path, [r for name, values in losses.items() for r in repeats(cell(name), values)])
    calls = [row["loss_vs_baseline"] for row in read(tmp_path).rows]
    assert calls == ["baseline", "better", "worse", "tie", "tie", "tie"]
    assert (
        read(tmp_path)
        .groups[0]
        .notes[0]
        .startswith("Seeds that would settle an unclear loss: about")
    )


def test_the_suites_min_effect_decides_ties(tmp_path):
    trials = [*repeats(cell("a"), [2.0, 2.0]), *repeats(cell("b"), [2.05, 2.05], seconds=0.011)]
    loose = rows(write(tmp_path / "1", trials, min_effect=MinEffect(loss=0.1, speed=0.2)))["b"]
    strict = rows(write(tmp_path / "2", trials))["b"]
    assert (loose["loss_vs_baseline"], loose["speed_vs_baseline"]) == ("tie", "tie")
    assert (strict["loss_vs_baseline"], strict["speed_vs_baseline"]) == ("worse", "worse")


def test_one_seed_gives_gaps_and_no_calls(tmp_path):
    write(tmp_path, [result(cell("a")), result(cell("b"), loss=3.0, seconds=0.02)])
    [group] = read(tmp_path).groups
    row = group.entries[1].row
    assert (row["loss_gap"], row["loss_vs_baseline"], row["speed_vs_baseline"]) == (1, None, None)
    assert [note.split()[0] for note in group.notes] == ["One", "Untuned:"]


def test_each_workload_has_its_own_baseline(tmp_path):
    write(tmp_path, [*repeats(cell("a")), *repeats(cell("a", workload="mlp"), [0.1, 0.2, 0.3])])
    assert [row["loss_vs_baseline"] for row in read(tmp_path).rows] == ["baseline"] * 2


def test_a_failed_baseline_is_not_replaced(tmp_path):
    write(tmp_path, [*repeats(cell("a"), status="invalid", reason="no"), *repeats(cell("b"))])
    [group] = read(tmp_path).groups
    assert [entry.row["loss_vs_baseline"] for entry in group.entries] == [None, None]
    assert "The baseline, a, is invalid" in group.warnings[0]


def test_emulated_speed_is_shown_and_not_ranked(tmp_path):
    write(tmp_path, [*repeats(cell("a")), *repeats(cell("b"), seconds=0.03, emulated=True)])
    row = rows(tmp_path)["b"]
    assert (row["step_seconds"], row["emulated"], row["speed_vs_baseline"]) == (0.03, True, None)


@pytest.mark.parametrize(("control", "call"), [(0.0101, "worse"), (0.012, "tie")])
def test_a_baseline_that_differs_from_itself_turns_smaller_gaps_into_ties(tmp_path, control, call):
    controls = repeats(cell("a"), seconds=control, purpose="control")
    write(tmp_path, [*repeats(cell("a")), *repeats(cell("b"), seconds=0.011), *controls])
    [group] = read(tmp_path).groups
    assert group.entries[1].row["speed_vs_baseline"] == call
    assert any("differed by 20.0%" in text for text in group.warnings) == (call == "tie")


@pytest.mark.parametrize(
    ("seconds", "noisy"), [([0.05, 0.1, 0.15, 0.08, 0.2], True), ([0.1, 0.1, 0.1, 0.1, 0.9], False)]
)
def test_scattered_blocks_warn_and_a_periodic_cost_does_not(tmp_path, seconds, noisy):
    write(tmp_path, [result(cell(name), blocks=[(10, s) for s in seconds]) for name in "ab"])
    assert bool(read(tmp_path).groups[0].warnings) == noisy


def test_time_to_target_is_compile_time_plus_steps_to_the_first_crossing(tmp_path):
    compiled = {"figures": {"compile_cold_seconds": 7.0}}
    trials = [
        result(cell("a"), 0, curve=[4, 3, 2.0, 2.6, 2], seconds=0.1, **compiled),
        result(cell("a"), 1, curve=[4, 3, 2.8, 2.6, 2], seconds=0.1, **compiled),
        result(cell("b"), 0, curve=[4, None, 3, 3, 2.6]),
    ]
    found = rows(write(tmp_path, trials), target_loss=2.5)
    keys = ("steps_to_target", "samples_to_target", "seconds_to_target")
    assert [found["a"][key] for key in keys] == [50, 800, 12.0]
    assert [found["b"][key] for key in keys] == [None] * 3


@pytest.mark.parametrize(("seconds", "payoff"), [(0.25, 240), (0.499, None), (0.6, None)])
def test_compiling_pays_off_against_the_eager_sibling(tmp_path, seconds, payoff):
    cold = {"compile_cold_seconds": 60.0}
    trials = [
        result(cell("other", optimizer="sgd"), seconds=9.0),
        result(cell("eager", compile="eager"), seconds=0.5),
        result(cell("compiled", compile="inductor"), seconds=seconds, figures=cold),
    ]
    assert rows(write(tmp_path, trials))["compiled"]["compile_payoff_steps"] == payoff


def test_scaling_is_throughput_per_rank_against_one_process(tmp_path):
    two = {"seconds": 0.0125, "samples_per_step": 32, "figures": {"ranks": 2}}
    trials = [result(cell("1", parallel="single")), result(cell("2", parallel="ddp"), **two)]
    row = rows(write(tmp_path, trials))["2"]
    assert (row["scaling_efficiency"], row["speedup"]) == pytest.approx((0.8, 1.6))


@pytest.mark.parametrize("digest", ["old", "new"])
def test_cells_that_read_different_versions_of_a_file_are_flagged(tmp_path, digest):
    trials = [
        result(cell("a"), inputs={"data.csv": "old"}),
        result(cell("b"), inputs={"data.csv": digest}),
    ]
    [group] = read(write(tmp_path, trials)).groups
    assert any("data.csv changed" in text for text in group.warnings) == (digest == "new")
