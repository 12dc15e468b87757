"""Every pair of values from two axes runs, is refused, or fails for a documented cause."""

import random
import re
from pathlib import Path

import pytest
import torch
from support.compiling import clean_compiler, net
from support.pairs import AXES, all_pairs, cells, compiles_kernels, covering_array, names, pairs_in
from support.trials import host, verdict

from optlab.plan.rules import judge
from optlab.schema.trial import Trial
from optlab.worker.process.outcome import run_trial
from optlab.worker.process.recorder import TrialContext

MANUAL = (Path(__file__).parents[1] / "docs" / "planning.md").read_text("utf-8")
# The rows of the manual's table: a value, a status, and words of the reason.
CAUSES = re.findall(r"^\| `([\w-]+)` \| `(inactive|diverged)` \| `([^`]+)` \|", MANUAL, re.M)
SHARDS = 8


def faults(rows, scratch):
    found = []
    for cell in rows:
        with clean_compiler():
            trial = Trial(cell=cell, seed=0)
            result = run_trial(TrialContext(trial, host(), torch.device("cpu"), scratch=scratch))
        values = list(names(cell).values())
        reasons = [f"expected {each.claim}" for each in result.evidence if not each.holds]
        explained = all(
            any(v in values and s == result.status and words in reason for v, s, words in CAUSES)
            for reason in reasons or [result.reason or ""]
        )
        if result.status != "ok" and not explained:
            found.append(f"{' '.join(values)}: {result.status}: {result.reason}")
    return found


def test_the_rows_hold_every_pair_that_is_not_refused():
    rows = covering_array()
    assert all(judge(cell, host()).status == "runnable" for cell in rows)
    left = all_pairs().difference(*(pairs_in(names(cell)) for cell in rows))
    values = {axis: sorted({n for pair in left for a, n in pair if a == axis}) for axis in AXES}
    defaults = cells("matrix", {})[0]
    choices = {
        (axis, choice.name): choice
        for cell in cells("vary", {axis: found for axis, found in values.items() if found})
        for axis, choice in cell.choices.items()
    }
    for pair in left:
        cell = defaults.replace(choices=defaults.choices | {a: choices[a, n] for a, n in pair})
        found = judge(cell, host())
        assert found.status != "runnable", pair
        assert any(name in found.reason for _, name in pair), (pair, found.reason)


@pytest.mark.parametrize(
    "pair",
    [
        (("layers", "nf4"), ("checkpointing", "recompute")),  # which runs only with an adapter
        (("layers", "bnb-embedding"), ("update", "in-backward")),  # only with an 8-bit optimizer
    ],
)
def test_a_pair_that_needs_a_third_value_gets_a_row_with_it(pair):
    pytest.importorskip("peft")
    assert any(pair in pairs_in(names(cell)) for cell in covering_array())


INT8_WEIGHTS = {"optimizer": {"name": "q-galore", "int8_weights": True}}


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        (INT8_WEIGHTS | {"precision": "bf16-master"}, "fp32 copies"),
        (INT8_WEIGHTS | {"precision": "fp16-lean"}, "fp32 copies"),
        (INT8_WEIGHTS | {"precision": "fp8-te"}, "memory directly"),
        (INT8_WEIGHTS | {"parallel": "ddp"}, "taken hold"),
        ({"adapter": {"name": "lora", "cast_frozen": True}}, "this precision has none"),
    ],
)
def test_plan_refuses_pairs_that_an_option_makes_impossible(axes, cause):
    found = verdict(net(), **axes)
    assert (found.status, cause in found.reason) == ("invalid", True)


def test_a_sample_of_the_rows(tmp_path):
    quick = [cell for cell in covering_array() if not compiles_kernels(cell)]
    random.Random(0).shuffle(quick)
    eager = [cell for cell in quick if names(cell)["compile"] == "eager"]
    traced = [cell for cell in quick if names(cell)["compile"] != "eager"]
    assert faults(eager[:24] + traced[:2], tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_row(shard, tmp_path):
    assert faults(covering_array()[shard::SHARDS], tmp_path) == []


def test_only_a_documented_cause_excuses_a_row(tmp_path, monkeypatch):
    rows = cells("matrix", {"optimizer": ["dadapt-adagrad"]})
    assert faults(rows, tmp_path) == []
    monkeypatch.setitem(globals(), "CAUSES", [])
    [fault] = faults(rows, tmp_path)
    assert "inactive" in fault
