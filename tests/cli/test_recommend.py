import json

import pytest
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


@pytest.mark.parametrize("option", ["--memory", "--target-loss", "--workload"])
def test_a_bad_value_is_status_2(folder, option):
    status, _, err = optlab("recommend", folder, option, "plenty")
    assert (status, option in err) == (2, True)
