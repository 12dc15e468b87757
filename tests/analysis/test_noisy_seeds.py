"""Rows and notes of cells whose seeds disagree."""

import pytest
from support.results import cell, read, repeats, result, rows, write


def test_the_speedup_is_the_ratio_of_the_step_times_beside_it(tmp_path):
    slow_once = repeats(cell("b"), seconds=[0.005, 0.005, 0.03])
    found = rows(write(tmp_path, [*repeats(cell("a"), seconds=0.01), *slow_once]))
    assert found["b"]["speedup"] == pytest.approx((4 / 3) ** (1 / 3))
    assert found["b"]["speedup"] == pytest.approx(0.01 / found["b"]["step_seconds"])


@pytest.mark.parametrize(
    ("seconds", "control", "pays"),
    [([0.25] * 3, 0.5, True), ([0.25] * 3, 1.5, False), ([0.2, 0.4, 0.6], 0.5, False)],
)
def test_compiling_does_not_pay_off_by_a_gap_inside_the_noise(tmp_path, seconds, control, pays):
    eager, compiled = cell("eager", compile="eager"), cell("compiled", compile="inductor")
    trials = [
        *repeats(eager, seconds=0.5),
        *repeats(eager, seconds=control, purpose="control"),
        *repeats(compiled, seconds=seconds, figures={"compile_cold_seconds": 60.0}),
    ]
    payoff = rows(write(tmp_path, trials))["compiled"]["compile_payoff_steps"]
    assert payoff == (240 if pays else None)


@pytest.mark.parametrize(
    ("notes", "merged"),
    [
        (["10 of 15 stood.", "2 of 15 stood.", "2 of 15 stood."], "2 or 10 of 15 stood."),
        (["Only 9% ran.", "Only 12% ran."], "Only 9% or 12% ran."),
        (["1 of 2 stood.", "3 of 4 stood."], "1 of 2 stood. 3 of 4 stood."),
        (["blocks.0 stood.", "blocks.1 stood."], "blocks.0 stood. blocks.1 stood."),
    ],
)
def test_notes_that_differ_in_one_number_become_one(tmp_path, notes, merged):
    trials = [result(cell("a"), seed, notes=[note]) for seed, note in enumerate(notes)]
    assert rows(write(tmp_path, trials))["a"]["notes"] == merged


def test_a_note_of_failed_cells_is_not_said_of_the_others(tmp_path):
    failed = [result(cell(name), status="diverged", notes=["It stalled."]) for name in "cd"]
    [group] = read(write(tmp_path, [result(cell("a")), result(cell("b")), *failed])).groups
    assert "c, d: It stalled." in group.notes
