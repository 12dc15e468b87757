import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fuzzing import VALUES, WORDS, edited, fuzz, retyped, rounds

from optlab import catalog
from optlab.catalog.host import Host
from optlab.config.document import parse_document
from optlab.config.ds_config import locate
from optlab.config.suite import KEYS, load_suite
from optlab.plan.cells import expand
from optlab.plan.rules import conflicts_of
from optlab.schema.settings import Train

SUITE = """\
x-shared: &a {lr: 1e-3}
name: fuzz
workload: [{name: gpt, size: tiny}, {target: "own.py:make", width: 8}]
train:
  steps: 10
  clip: 1.0
  schedule: {name: cosine, warmup: 2}
seeds: [0, 1]
matrix:
  optimizer:
    - {<<: *a, name: adamw, betas: [0.9, 0.99], label: first}
    - {name: galore-adamw, rank: 4}
    - {target: "own.py:make", width: 2}
  precision: [fp32, {name: fp16-master, init_scale: 128}]
  parallel: {name: deepspeed, stage: 1, scheduler: {type: WarmupLR, params: {warmup_num_steps: 2}}}
exclude: [{optimizer: {name: adamw, lr: 1e-3}, precision: fp32}]
tune: {trials: 9, options: {weight_decay: [0, 0.1]}}
min_effect: {loss: 0.1}
"""
OPTIONS = [
    n for kind in catalog.KINDS for t in catalog.techniques(kind).values() for n in t.options
]
# Those two would ask the Hugging Face hub.
NAMES = sorted({*KEYS, *catalog.AXES, *Train.model_fields, *OPTIONS} - {"tokenizer", "model"})


@pytest.fixture
def load(tmp_path):
    (tmp_path / "own.py").write_text("def make(width=1, **more): ...\n")

    def load(text, *overrides):
        (tmp_path / "s.yaml").write_text(text, encoding="utf-8")
        return load_suite(tmp_path / "s.yaml", overrides)

    return load


def check(load, text, *overrides):
    """A suite that loads can be judged and stored, and its resolved form loads equal."""
    suite = load(text, *overrides)
    for cell in expand(suite, Host(device="cpu")):
        conflicts_of(cell)
        cell.model_dump_json()
    resolved = json.dumps(suite.resolved(), allow_nan=False)
    try:
        again = load(resolved)
    except ValueError as error:
        raise AssertionError(resolved) from error
    assert again.resolved() == suite.resolved()


@rounds(40, 1000)
def test_a_mistyped_suite_loads_or_is_refused_by_its_file(load, seeds):
    refusals = fuzz(seeds, lambda rng: retyped(SUITE, rng), lambda text: check(load, text))
    assert [each for each in refusals if "s.yaml" not in each] == []


@rounds(40, 1000)
def test_a_suite_with_any_values_loads_or_is_refused_by_its_line(load, seeds):
    value = parse_document(SUITE, "s").value
    refusals = fuzz(
        seeds,
        lambda rng: json.dumps(edited(value, rng, NAMES), indent=1),
        lambda text: check(load, text),
    )
    assert [each for each in refusals if not each.partition("s.yaml:")[2][0].isdigit()] == []


@rounds(40, 1000)
def test_any_override_applies_or_is_refused(load, seeds):
    keys = [".".join(map(str, key)) for key in parse_document(SUITE, "s").places if key]

    def make(rng):
        key = rng.choice(keys) + rng.choice(["", "", ".0", f".{rng.choice(NAMES)}"])
        override = f"{key}={rng.choice([rng.choice(WORDS), json.dumps(rng.choice(VALUES)), '2'])}"
        return retyped(override, rng) if rng.random() < 0.3 else override

    fuzz(seeds, make, lambda override: check(load, SUITE, override))


@rounds(40, 1000)
def test_any_ds_config_is_read_or_refused(tmp_path, seeds):
    config = {
        "zero_optimization": {"stage": 3, "overlap_comm": True, "offload_param": {"device": "cpu"}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
        "bf16": {"enabled": True},
    }

    def read(text):
        (tmp_path / "ds.json").write_text(text)
        json.dumps(locate({"ds_config": str(tmp_path / "ds.json")}, tmp_path), allow_nan=False)

    fuzz(seeds, lambda rng: json.dumps(edited(config, rng, ["offload_optimizer"])), read)


@given(st.floats(1e-12, 1e6), st.sampled_from(["{!r}", "{:.17e}", "{:.17E}", '"{!r}"', "{:_}"]))
def test_an_override_sets_the_number_that_python_wrote(lr, form):
    suite = load_suite(
        {"workload": "mlp"}, [f"matrix.optimizer={{name: sgd, lr: {form.format(lr)}}}"]
    )
    assert suite.axes["optimizer"][0].options["lr"] == lr
