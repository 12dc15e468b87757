import io
import re

import pytest
from rich.cells import cell_len
from rich.console import Console
from support import suites_shown
from support.results import cell, read, repeats, result, write

from optlab.analysis.naming import name_cells
from optlab.report.terminal import print_table

WIDTHS = [80, 100, 200]


def shown(folder, width):
    out = io.StringIO()
    print_table(read(folder), Console(file=out, width=width, color_system=None))
    return out.getvalue()


def table(folder, width):
    """Each row's text by column, from the one table that there must be."""
    text = shown(folder, width)
    [(head, body)] = re.findall(r"^(cell .*)\n─+\n((?:.+\n)+)", text, re.MULTILINE)
    assert max(map(cell_len, [head, *body.splitlines()])) <= width
    ends = {title[0]: title.end() for title in re.finditer(r"\S+( \S+)*", head)}
    lines = [line for line in body.splitlines() if not line.startswith(" ")]
    return [
        {title: line[:end].split("  ")[-1].strip() for title, end in ends.items()} for line in lines
    ]


@pytest.mark.parametrize("width", WIDTHS)
def test_a_tuned_suite_shows_its_lr_and_the_users_metric(tmp_path, width):
    rows = table(suites_shown.tuned_with_metrics(tmp_path), width)
    assert [row["lr"] for row in rows] == ["0.003", "0.006", "0.009"]
    assert (rows[1]["loss"], rows[1]["f1_macro"]) == ("2.120", "0.8125")
    assert rows[1]["to target"].startswith("750 ms")
    assert not {"ppl", "steps", "samples/s"} & set(rows[0])


@pytest.mark.parametrize("width", WIDTHS)
def test_equal_time_shows_the_steps_and_no_time_to_a_target(tmp_path, width):
    rows = table(suites_shown.equal_time(tmp_path), width)
    assert [row["steps"] for row in rows] == ["1,000", "800", "667"]
    assert "to target" not in rows[0]


@pytest.mark.parametrize("width", WIDTHS)
def test_forty_cells_are_one_table_with_the_failures_below(tmp_path, width):
    folder = suites_shown.forty_cells(tmp_path)
    rows, text = table(folder, width), " ".join(shown(folder, width).split())
    assert len(rows) == 19
    assert {"loss", "loss gap", "to target", "speed", "peak"} <= set(rows[0])
    assert "unavailable: every cell with tf32: tf32 needs a CUDA device. diverged: sgd /" in text


def test_calls_become_marks_with_a_legend_only_where_words_do_not_fit(tmp_path):
    folder = suites_shown.equal_time(tmp_path)
    assert [table(folder, width)[1]["speed"] for width in (80, 100)] == ["0.80x*", "0.80x slower"]
    assert ["* clearly better" in shown(folder, width) for width in (80, 100)] == [True, False]


def test_one_cell_shows_its_step_time_and_no_comparison(tmp_path):
    [row] = table(write(tmp_path, [result(cell())]), 80)
    assert (row["step"], {"loss gap", "speed", "to target"} & set(row)) == ("10.0 ms", set())


def test_the_verdicts_of_all_tables_stand_together_at_the_end(tmp_path):
    trials = [
        trial
        for workload, best in (("gpt", "a"), ("vit", "b"))
        for label in "ab"
        for trial in repeats(cell(label, workload=workload), [2.0 - (label == best)] * 3)
    ]
    _, verdicts = shown(write(tmp_path, trials), 100).split("\nVerdicts ─")
    assert re.findall(r"^(\w+), train.*:\n(\w) reaches", verdicts, re.M) == [
        ("gpt", "a"),
        ("vit", "b"),
    ]


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ("a/x b/x c/x", "every cell with x"),
        ("a/x b/x", "a / x, b / x"),
        ("a/x b/x c/x c/y", "every cell with x, c / y"),
        ("a/x a/y b/x b/y", "every cell with a or b"),
        ("a/x a/y b/x b/y c/x c/y", "every cell"),
        ("", ""),
    ],
)
def test_cells_are_named_by_a_shared_part_only_if_it_picks_no_other(tmp_path, chosen, expected):
    trials = [result(cell(f"{first} / {second}")) for first in "abc" for second in "xy"]
    cells = read(write(tmp_path, trials)).entries
    named = [each for each in cells if each.label.replace(" ", "") in chosen]
    assert name_cells(named, cells) == expected
