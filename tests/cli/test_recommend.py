import json
import shlex
import shutil

import pytest
from support import planted
from support.command import optlab
from support.results import cell, repeats, write


@pytest.fixture
def folder(tmp_path):
    big = repeats(cell("big"), [1.0, 1.1, 1.2], peak=30 * 10**9)
    return write(tmp_path, [*big, *repeats(cell("small")), *repeats(cell("same"))])


def test_json_names_the_winner_its_ties_and_why_others_lost(folder):
    status, out, _ = optlab("recommend", folder, "--memory", "24GB", "--format", "json")
    answer = json.loads(out)
    assert (status, answer["winner"]["label"], answer["ties"][0]["label"]) == (0, "small", "same")
    assert answer["winner"]["target_loss"] == answer["target_loss"] == pytest.approx(2.1)
    assert answer["lost"][0]["why"] == "needs 30.0 GB, which is 6.00 GB over the budget"


def test_the_table_ends_in_code_that_can_be_copied_whole(folder):
    _, table, _ = optlab("recommend", folder)
    _, code, _ = optlab("recommend", folder, "--format", "python")
    assert "small, same: never reached 1.100" in table
    assert table.endswith(code)
    assert "class Trainer" in code


def test_nothing_fits_is_status_1(folder):
    status, out, _ = optlab("recommend", folder, "--memory", "1MB", "--format", "json")
    assert (status, json.loads(out)["winner"], json.loads(out)["ties"]) == (1, None, [])


def test_each_workload_gets_its_own_answer(folder):
    write(folder, repeats(cell("vision", workload="mlp")))
    answer = json.loads(optlab("recommend", folder, "--format", "json")[1])
    assert [a["winner"]["label"] for a in (answer, *answer["other_groups"])] == ["vision", "big"]
    assert "vision" not in optlab("recommend", folder, "--workload", "gpt")[1]


@pytest.mark.parametrize("option", ["--memory", "--target-loss", "--workload", "--objective"])
def test_a_bad_value_is_status_2(folder, option):
    status, _, err = optlab("recommend", folder, option, "plenty")
    assert (status, option in err) == (2, True)


def decide(project, monkeypatch, cells, *options):
    """Run a suite, delete its file, and follow the advice from another folder."""
    shutil.copy(planted.__file__, project / "mine.py")
    (project / "start.txt").write_text("4")
    suite = {
        "workload": {"target": "mine:make", "start": "start.txt"},
        "train": {"steps": 12, "untimed_steps": 2},
        "matrix": {"optimizer": [{"target": "mine.py:Planted"} | each for each in cells]},
    }
    (project / "suite.json").write_text(json.dumps(suite))
    folder = project / "my results"
    assert optlab("run", project / "suite.json", "--out", folder)[0] == 0
    (project / "suite.json").unlink()
    monkeypatch.chdir(project.parent)
    before = json.loads(optlab("recommend", folder, "--format", "json", *options)[1])
    status, _, err = optlab(*shlex.split(before["next"])[1:])
    assert (before["decided"], status) == (False, 0), err
    return before, json.loads(optlab("recommend", folder, "--format", "json", *options)[1])


def test_the_next_command_adds_seeds_to_the_same_cells(tmp_path, monkeypatch):
    cells = [{"label": "a", "gain": 2.0}, {"label": "b", "gain": 1.9}]
    before, after = decide(tmp_path, monkeypatch, cells, "--objective", "loss")
    assert (after["decided"], after["winner"]["label"], after["winner"]["seeds"]) == (True, "b", 3)
    assert after["winner"]["cell"] == before["winner"]["cell"]


@pytest.mark.slow
def test_the_next_command_gives_a_fast_cell_equal_time(tmp_path, monkeypatch):
    cells = [
        {"label": "slow", "gain": 1.8, "seconds": 0.1},
        {"label": "fast", "gain": 2.0, "seconds": 0.01},
    ]
    before, after = decide(tmp_path, monkeypatch, cells)
    assert (before["winner"]["label"], before["open"][0]["label"]) == ("slow", "fast")
    assert (after["winner"]["label"], after["decided"]) == ("fast", True)


def test_a_damaged_record_is_refused_by_name(folder):
    [record] = (folder / "runs").iterdir()
    record.write_text(json.dumps(json.loads(record.read_text()) | {"cells": 3}))
    status, _, err = optlab("plan", record)
    assert (status, "cells: is damaged" in " ".join(err.split())) == (2, True)
