import json
import shutil

import pytest

from optlab.config.suite import load_suite
from optlab.errors import InputError

CLEAN = """\
workload: {name: gpt, size: tiny}
train:
  steps: 10000
  clip: 0
  schedule: {name: cosine, warmup: 100}
seeds: [3]
matrix:
  optimizer:
    - {name: adamw, lr: 0.001, amsgrad: true}
    - {name: adamw-8bit, lr: 0.1}
  precision: [fp32]
exclude: [{optimizer: adamw-8bit, compile: inductor}]
"""
LOOSE = """\
x-shared: &shared {lr: "0.1"}
workload: [{name: GPT, size: Tiny}]
train: {steps: 10_000, clip: off, schedule: {name: Cosine, warmup: 1e2}}
seeds: "3"
matrix:
  optimizer:
    - {name: AdamW, lr: 1e-3, amsgrad: yes}
    - {<<: *shared, name: adamw_8bit}
  precision: float32
  checkpointing: off
exclude: {optimizer: AdamW8bit, compile: auto}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8"):
        (tmp_path / "suite.yaml").write_bytes(text.encode(encoding))
        return load_suite(tmp_path / "suite.yaml", overrides, lambda *_: ("eager", "ts"))

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("text", [LOOSE, CLEAN.replace("\n", "\r\n")], ids=["loose", "crlf"])
def test_ordinary_variants_give_the_same_suite(load, text, encoding):
    assert load(text, encoding=encoding).resolved() == load(CLEAN).resolved()


def test_a_resolved_suite_loads_equal(load):
    suite = load(CLEAN, "matrix.compile=[eager, inductor, ts]", "matrix.precision=[fp32, fp32]")
    again = load(json.dumps(suite.resolved()))
    assert again.resolved() == suite.resolved()
    assert (again.axes, again.workloads) == (suite.axes, suite.workloads)


def test_defaults(load):
    suite = load("workload: gpt")
    assert (suite.train.schedule.name, suite.train.schedule.warmup_steps(200)) == ("cosine", 10)
    assert (suite.train.clip, suite.train.accumulation, suite.seeds) == (0, 1, [0])
    assert load("workload: gpt", "matrix.optimizer=prodigy").axes["optimizer"][0].options["lr"] == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("train:", "trian:", r":2: trian: unknown key\. Did you mean 'train'"),
        ("steps:", "stepz:", r":3: train\.stepz: unknown key\. Did you mean 'steps'"),
        ("warmup:", "warmpu:", r":5: train\.schedule\.warmpu: .* Did you mean 'warmup'"),
        ("cosine", "cosin", r":5: train\.schedule\.name: .* Did you mean 'cosine'"),
        ("10000", "-5", r":3: train\.steps: must be greater than or equal to 1, not -5"),
        ("10000", "1.5", r":3: train\.steps: must be a whole number"),
        ("10000", "true", r":3: train\.steps: must be a number"),
        ("clip: 0", "clip: 0,5", r":4: train\.clip: '0,5' has a comma"),
        ("name: adamw,", "name: admaw,", r":9: matrix\.optimizer\.0\.name: .* mean 'adamw'"),
        ("name: adamw,", "nmae: adamw,", r":9: .*nmae: unknown key\. Did you mean 'name'"),
        ("amsgrad", "amsgard", r":9: .*amsgard: unknown key\. Did you mean 'amsgrad'"),
        ("0.001", "0,001", r":9: '0,001' has a comma; write a decimal point"),
        ("0.001", ".nan", r":9: .*lr: must be a finite number"),
        ("0.001", "-1e-3", r":9: .*lr: must be above 0"),
        ("[fp32]", "[bf16]", r":11: .*ambiguous.*bf16-mixed, bf16-true, bf16-master"),
        ("[fp32]", "[]", r":11: matrix\.precision: needs at least one value"),
        ("precision:", "precission:", r":11: .*unknown axis\. Did you mean 'precision'"),
        ("precision: [fp32]", "compile: inducter", r":11: .* Did you mean 'inductor'"),
        ("compile: inductor", "compile: inducter", r":12: exclude\.0\.compile: .* 'inductor'"),
        ("seeds: [3]", "seeds: [3, 3]", r":6: seeds\.1: 3 is listed twice"),
        ("seeds: [3]", "optimizer: sgd", r":6: .* Did you mean 'matrix\.optimizer'"),
        ("seeds: [3]", "vary: {}", r":6: vary: a suite has matrix or vary, not both"),
        ("name: gpt,", "name: gtp,", r":1: workload\.name: .* Did you mean 'gpt'"),
        ("size: tiny", "data: missing.txt", r":1: workload\.data: .*missing\.txt"),
    ],
)
def test_a_fault_names_the_file_line_key_and_cause(load, old, new, message):
    with pytest.raises(InputError, match=rf"suite\.yaml(?:{message})"):
        load(CLEAN.replace(old, new, 1))


def test_overrides_reach_keys_items_and_bare_names(load):
    suite = load(
        "workload: gpt\nvary: {optimizer: [adamw, sgd]}",
        "train.steps=5e1",
        "train.schedule=wsd",
        "workload.width=64",
        "matrix.optimizer.weight_decay=0.5",
        "vary.optimizer.1.lr=3e-4",
    )
    adamw, sgd = (choice.options for choice in suite.axes["optimizer"])
    assert (suite.train.steps, suite.train.schedule.name, suite.mode) == (50, "wsd", "vary")
    assert suite.workloads[0].options["width"] == 64
    assert (adamw["lr"], adamw["weight_decay"], sgd["lr"], sgd["weight_decay"]) == (
        1e-3,
        0.5,
        3e-4,
        0.5,
    )


def test_an_override_of_an_alias_leaves_its_anchor_alone(load):
    text = "workload: gpt\nmatrix: {optimizer: [&a {name: sgd, lr: 0.1}, *a]}"
    suite = load(text, "matrix.optimizer.1.lr=0.2")
    assert [choice.label for choice in suite.axes["optimizer"]] == ["sgd lr=0.1", "sgd lr=0.2"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stesp=5", "Did you mean 'steps'"),
        ("train.steps", "write it as key=value"),
        ("train.steps=many", "must be a number"),
        ("train.steps.x=1", "is one value"),
        ("matrix.optimizer.7.lr=1", "no item 7"),
    ],
)
def test_a_bad_override_is_named(load, override, message):
    with pytest.raises(InputError, match=f"override '{override}'.*{message}"):
        load(CLEAN, override)


def test_a_missing_suite_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'quickstart'"):
        load_suite("quickstrat")


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "projét one"
    folder.mkdir()
    (folder / "net.py").write_text("import parts\n\ndef make(width, table=None):\n    pass\n")
    (folder / "parts.py").write_text("SIZE = 1\n")
    (folder / "unrelated.py").write_text("")
    (folder / "table.csv").write_text("1,2\n")
    (folder / "s.yaml").write_text('workload: {target: "net.py:make", width: 4, table: table.csv}')
    return folder


@pytest.mark.parametrize(
    ("edited", "changes"),
    [("net.py", True), ("parts.py", True), ("unrelated.py", False)],
)
def test_the_users_code_is_part_of_the_id(project, edited, changes):
    before = load_suite(project / "s.yaml").workloads[0].id
    with (project / edited).open("a") as file:
        file.write("# edited\n")
    assert (load_suite(project / "s.yaml").workloads[0].id != before) == changes


def test_moving_a_project_keeps_its_ids(project):
    moved = shutil.copytree(project, project.with_name("elsewhere"))
    assert (
        load_suite(moved / "s.yaml").workloads[0].id
        == load_suite(project / "s.yaml").workloads[0].id
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("workload.target=nte.py:make", r"there is no file .* Did you mean 'net\.py'"),
        ("workload.target=net.py:mkae", "does not define 'mkae'. Did you mean 'make'"),
        ("workload.target=no_such_package.net:make", "there is no module"),
        ("workload.target=net.py", r"as file\.py:name"),
        ("workload.widht=3", "Did you mean 'width'"),
    ],
)
def test_a_bad_target_is_found_without_running_it(project, override, message):
    with pytest.raises(InputError, match=message):
        load_suite(project / "s.yaml", [override])
