"""Suites as people write them, beside the clean suites that they mean."""

import json
import unicodedata

import pytest

from optlab.config.ds_config import read_ds_config
from optlab.config.suite import load_suite
from optlab.errors import InputError
from optlab.store.folder import slug

OWN = "def make(steps: int = 1, rate=0.1, mode='a', flag=False, **more): ...\n"


@pytest.fixture
def load(tmp_path):
    (tmp_path / "own.py").write_text(OWN)

    def load(text, *overrides):
        text = text if text.startswith("workload") else f"workload: gpt\n{text}"
        (tmp_path / "s.yaml").write_text(text, encoding="utf-8")
        return load_suite(tmp_path / "s.yaml", overrides)

    return load


@pytest.mark.parametrize(
    ("loose", "clean"),
    [
        ("tune: No", ""),
        ("tune: ON", "tune: {}"),
        ("train: {eval_every: off, timeout: None, save_every: no}", "train: {eval_every: 0}"),
        ("train: {schedule: {warmup: off}}", "train: {schedule: {warmup: 0}}"),
        ("matrix: {compile: [off, true]}", "matrix: {compile: [eager, inductor]}"),
        ("matrix: {precision: torch.float32}", ""),
        (
            "matrix: {checkpointing: [no, yes]}\nexclude: {checkpointing: off}",
            "matrix: {checkpointing: [none, recompute]}\nexclude: {checkpointing: none}",
        ),
        ("matrix: {parallel: {name: deepspeed, offload: off}}", "matrix: {parallel: deepspeed}"),
        ("matrix: {optimizer: {name: adamw, lr: 1e\u22123}}", ""),
        ('seeds: "9007199254740993"', "seeds: [9007199254740993]"),
        ("name: 1.10", "name: '1.10'"),
        ("workload: {name: gpt, tokenizer: Byte}", "workload: {name: gpt, tokenizer: byte}"),
    ],
)
def test_a_loose_suite_equals_the_clean_one(load, loose, clean):
    assert load(loose).resolved() == load(clean).resolved()


@pytest.mark.parametrize(
    ("overrides", "clean"),
    [
        (["tune=off", "tune.trials=7"], "tune: {trials: 7}"),
        (["matrix.optimizer=adamw", "matrix.optimizer.0=sgd"], "matrix: {optimizer: sgd}"),
        (["+name=run #2"], "name: 'run #2'"),
        (["name=1e3"], "name: '1e3'"),
    ],
)
def test_overrides_equal_the_suite_that_they_spell(load, overrides, clean):
    assert load("", *overrides).resolved() == load(clean).resolved()


def test_an_override_of_every_item_gives_each_its_own_copy(load):
    text = "matrix: {optimizer: [adamw, adam]}"
    suite = load(text, "matrix.optimizer.betas=[0.5, 0.6]", "matrix.optimizer.0.betas.1=0.7")
    assert [each.options["betas"] for each in suite.axes["optimizer"]] == [[0.5, 0.7], [0.5, 0.6]]


def test_an_override_of_the_key_0_keeps_the_rest_of_its_mapping(load):
    text = "workload: {target: 'own.py:make', weights: {0: 1, 1: 5}}"
    assert load(text, "workload.weights.0=2").workloads[0].options == {"weights": {"0": 2, "1": 5}}


@pytest.mark.parametrize("steps", ["1e3", "'1e3'"])
def test_a_users_options_arrive_in_the_types_that_they_mean(load, steps):
    options = "rate: '0.1', mode: off, flag: 'no', a: no, b: 'no', size: [On, None]"
    text = f"workload: {{target: 'own.py:make', steps: {steps}, {options}}}"
    found = load(text).workloads[0].options
    expected = {"steps": 1000, "rate": 0.1, "mode": "off", "flag": False, "a": False, "b": "no"}
    assert json.dumps(found) == json.dumps(expected | {"size": [True, None]})


def test_labels_keep_their_spelling_and_never_collide(load):
    items = "{name: sgd, label: 1e-3}, sgd, sgd, {name: sgd, label: 'sgd #2'}"
    labels = [each.label for each in load(f"matrix: {{optimizer: [{items}]}}").axes["optimizer"]]
    assert labels == ["1e-3", "sgd", "sgd #3", "sgd #2"]


@pytest.mark.parametrize("written", ["mes données/été.txt", "mes données\\été.txt"])
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_path_is_found_however_its_system_spells_it(load, tmp_path, written, form):
    path = tmp_path / unicodedata.normalize(form, "mes données/été.txt")
    path.parent.mkdir()
    path.write_text("some words " * 200)
    assert path.samefile(
        load(f"workload: {{name: gpt, data: '{written}'}}").workloads[0].options["data"]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds: 0, 1", r":2: seeds: .*Write a list in brackets: \[0, 1\]"),
        ("matrix:\n  precision: fp32, tf32", r":3: .*in brackets: \[fp32, tf32\]"),
        ("matrix: {optimizer: torch.optim.RAdam}", r":2: .*write torch\.optim:RAdam"),
        ("train:\n  steps:10", ":2: train: .*a space after the colon"),
        ("name: [red]", ":2: name: must be text.*quotes"),
        ("workload:\n  target: own.py:make\n  eps: 0,5", ":3: workload.eps: '0,5' has a comma"),
        ("workload:\n  target: own.py:make\n  eps: NaN", ":3: workload.eps: must be a finite"),
        (f"workload: {{name: gpt, data: {'x' * 300}}}", ":1: workload.data: .*too long"),
        ("workload: {target: '~nobody-here/a.py:b'}", ":1: workload.target: there is no file"),
        (
            f"x-a: &a [{'off, ' * 50}]\nmatrix: {{compile: *a, layers: *a, update: *a}}",
            ":3: matrix: makes 125,000 cells, and the limit is 100,000",
        ),
        (
            f"x-a: &a [{'off, ' * 300}]\nmatrix: {{compile: *a, layers: *a}}\n"
            f"seeds: {[*range(12)]}",
            ":4: seeds: makes 1,080,000 trials",
        ),
    ],
    ids=range(11),
)
def test_a_slip_is_named_with_its_line(load, text, message):
    with pytest.raises(InputError, match=rf"s\.yaml{message}"):
        load(text)


def test_a_ds_config_is_read_as_a_suite_is(tmp_path):
    path = tmp_path / "ds.json"
    text = '{"a": "AUTO",\r\n\t"bf16": {"enabled": "false"}, "b": "10_000", "c": "1e-3",}'
    path.write_bytes(text.encode("utf-16"))
    assert (
        json.dumps(read_ds_config(path)) == '{"bf16": {"enabled": false}, "b": 10000, "c": 0.001}'
    )
    for text, message in (('{"a": 1,\n"a": 2}', "set twice"), ('{\n"a": NaN}', "finite")):
        path.write_text(text)
        with pytest.raises(InputError, match=rf"ds\.json:2: a: .*{message}"):
            read_ds_config(path)


def test_names_and_paths_in_a_ds_config_stay_text(tmp_path):
    names = {"job_name": "2024", "output_path": "1,5", "project": "no"}
    (tmp_path / "ds.json").write_text(json.dumps({"csv_monitor": names, "sub_group_size": "1e9"}))
    assert read_ds_config(tmp_path / "ds.json") == {"csv_monitor": names, "sub_group_size": 1e9}


def test_a_users_signature_decides_whatever_the_option_is_called(load, tmp_path):
    (tmp_path / "own.py").write_text("def make(use_prefix: bool = True, n_group: int = 1): ...\n")
    suite = load("workload: {target: 'own.py:make', use_prefix: 'no', n_group: '4'}")
    assert json.dumps(suite.workloads[0].options) == '{"use_prefix": false, "n_group": 4}'


def test_a_name_stays_itself_in_a_file_name_and_cannot_leave_its_folder():
    names = ["my_suite", "Essai e\u0301te\u0301", "模型", "../x", "..", "-rf $(a)\n", "𠮷" * 99]
    expected = ["my_suite", "essai-été", "模型", "x", "suite", "rf-a", "𠮷" * 45]
    assert list(map(slug, names)) == expected
