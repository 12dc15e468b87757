import json

import pytest

from optlab.catalog.host import Host
from optlab.config.suite import load_suite
from optlab.launch.attempt import attempt
from optlab.launch.provenance import drift
from optlab.plan.cells import expand
from optlab.schema.trial import Trial

HOST = Host(device="cpu", packages={"torch": "2.13", "torch-optlab": "0.1", "transformers": "5"})
FILES = {
    "text.txt": "to be or not to be " * 500,
    "mine.py": "def make(data): ...\n",
    "model/config.json": "{}",
    "model/model.safetensors": "weights",
    "words/tokenizer.json": "{}",
}
GPT = {"name": "gpt", "size": "tiny", "data": "text.txt"}
HF = {"name": "hf", "model": "model", "tokenizer": "words", "data": "text.txt"}


def planned(folder, workload):
    for name, text in (FILES | {"s.json": json.dumps({"workload": workload})}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return expand(load_suite(folder / "s.json"), HOST)[0]


@pytest.mark.parametrize(
    ("workload", "edited"),
    [
        (GPT, "text.txt"),
        (HF, "model/model.safetensors"),
        (HF, "words/tokenizer.json"),
        ({"target": "mine.py:make", "data": "text.txt"}, "mine.py"),
    ],
)
def test_a_file_edited_after_planning_is_not_trained_under_the_old_id(tmp_path, workload, edited):
    cell = planned(tmp_path, workload)
    assert drift(cell, HOST) is None
    (tmp_path / edited).write_text(FILES[edited] + " ")
    result = attempt(None, Trial(cell=cell, seed=0), "cpu", tmp_path, print)
    assert result.status == "unavailable"
    for reason in (result.reason, drift(cell, HOST)):
        assert str(tmp_path / edited.partition("/")[0]) in reason


def test_data_that_is_gone_leaves_the_trial_missing(tmp_path):
    cell = planned(tmp_path, GPT)
    (tmp_path / "text.txt").unlink()
    result = attempt(None, Trial(cell=cell, seed=0), "cpu", tmp_path, print)
    assert result.status == "unavailable"
    assert "text.txt: cannot be read" in result.reason
