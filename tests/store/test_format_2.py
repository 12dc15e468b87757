"""Files of format 2. Every later release must pass these tests as they are.

test_format_1.py goes on from this folder's optimizer states too.
"""

import json
import re
from pathlib import Path
from statistics import mean

import pytest
from support.command import optlab as command
from support.saved_states import LATER_CASES

import optlab
from optlab.config.suite import load_suite
from optlab.store import ResultFolder

KEPT = Path(__file__).parents[1] / "fixtures" / "format-2"
PURPOSES = {
    "results": {"calibrate", "count", "measure"},
    "search": {"calibrate", "estimate", "tune", "measure"},
}


def raw(name, part):
    return {path.stem: json.loads(path.read_text()) for path in (KEPT / name / part).iterdir()}


def measured(name, label):
    trials = ((x, x["trial"]) for x in raw(name, "trials").values())
    return [x for x, of in trials if (of["purpose"], of["cell"]["label"]) == ("measure", label)]


def answer(*arguments):
    status, out, err = command(*arguments, "--format", "json")
    assert (status, err) == (0, "")
    return json.loads(out)


@pytest.mark.parametrize("name", PURPOSES)
def test_the_folder_opens_whole(name):
    folder, trials = ResultFolder(KEPT / name), raw(name, "trials")
    results = {result.trial.id: result for result in folder.results(pytest.fail)}
    assert {id_: (result.status, result.losses) for id_, result in results.items()} == {
        id_: (stored["status"], stored["losses"]) for id_, stored in trials.items()
    }
    assert {result.trial.purpose for result in results.values()} == PURPOSES[name]
    assert {x["format"] for x in (*trials.values(), *raw(name, "runs").values())} == {2}
    names = [load_suite(run.suite).name for run in folder.runs(pytest.fail)]
    assert sorted(names) == sorted(run["name"] for run in raw(name, "runs").values())
    assert command("report", KEPT / name)[::2] == (0, "")


def test_the_rows_have_the_stored_budgets_and_new_axes():
    rows = {row["label"]: row for row in answer("report", KEPT / "results")}
    curves = optlab.curves(KEPT / "results")
    assert len(rows) == 6
    for label, row in rows.items():
        [stored] = measured("results", label)
        assert (row["val_loss"], row["steps"]) == (stored["val_loss"], len(stored["losses"]))
        own = curves[(curves.label == label) & (curves.curve == "train_loss")]
        assert list(own.value) == stored["losses"]
    assert rows["adamw"]["steps"] != rows["compact-muon"]["steps"]
    assert (rows["chunked"]["cross_entropy"], rows["batch_size=32"]["batch_size"]) == (
        "chunked",
        32,
    )
    equal_time = answer("recommend", KEPT / "results", "--workload", "mlp")
    assert "equal time" in equal_time["verdict"]
    assert "lr_scale" in json.dumps(measured("results", "adamw")[0]["trial"])


def test_the_search_gives_its_stored_answer_and_its_final_suite():
    [run] = raw("search", "runs").values()
    stored, advice = run["search"], answer("recommend", KEPT / "search")
    assert (advice["winner"]["cell"], advice["trials"]) == (stored["winner"], stored["trials"])
    assert advice["speedup"] == stored["speedup"]["value"]
    assert [x["why"] for x in advice["dropped"]] == [x["why"] for x in stored["dropped"]]
    losses = [x["val_loss"] for x in measured("search", advice["winner"]["label"])]
    assert advice["winner"]["val_loss"] == pytest.approx(mean(losses))
    assert len(load_suite(KEPT / "search" / "final.yaml").seeds) == len(losses)


def test_every_kept_state_is_tried_and_no_file_has_an_absolute_path():
    assert {path.stem for path in (KEPT / "states").iterdir()} == set(LATER_CASES)
    texts = [path.read_text() for path in KEPT.rglob("*") if path.suffix in (".json", ".yaml")]
    assert re.findall(r"""["' ]/\w+/""", "".join(texts)) == []
