"""What the commands call things."""

import itertools
import re

import pytest
import typer.main
from support import results
from support.command import optlab
from support.results import HOST, cell, read, repeats

from optlab import catalog
from optlab.analysis.gate import Limits, compare
from optlab.cli import app
from optlab.config.suite import load_suite
from optlab.plan.cells import expand
from optlab.plan.rules import conflicts_of, judge
from optlab.schema.trial import Choice


@pytest.mark.parametrize("command", ["", *typer.main.get_command(app).commands])
def test_help_shows_no_python_type_and_no_doubled_bracket(command):
    status, out, _ = optlab(*command.split(), "--help")
    assert (status, "Usage:" in out) == (0, True)
    assert re.findall(r"<\w[^>]*>|\{\w|\[\[|\bbool\b", out) == []


def test_help_still_lists_an_options_choices():
    assert re.search(r"--format +table\|json", optlab("plan", "--help")[1])


@pytest.fixture
def cells_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in ("models", "others"):
        (tmp_path / f"{module}.py").write_text("def small(n=1): ...\ndef large(): ...\n")
    return lambda *workloads, **more: expand(load_suite({"workload": [*workloads]} | more), HOST)


SMALL = {"target": "models.py:small"}


@pytest.mark.parametrize(
    ("workloads", "labels"),
    [
        (["models.py:small", "models:large"], ["small", "large"]),
        (["models.py:small", "others.py:small"], ["models:small", "others:small"]),
        ([SMALL | {"n": 1}, SMALL | {"n": 2}], ["small n=1", "small n=2"]),
        ([SMALL | {"name": "mine"}, SMALL | {"label": "yours"}], ["mine", "yours"]),
    ],
)
def test_a_workload_is_labelled_by_its_function(cells_of, workloads, labels):
    assert [each.workload.label for each in cells_of(*workloads)] == labels


def test_the_released_label_by_module_keeps_its_id_and_still_matches(cells_of, tmp_path):
    [now], [released] = cells_of(SMALL), cells_of(SMALL | {"label": "models"})
    assert (now.workload.name, now.id, now.slot) == ("models", released.id, released.slot)
    assert now.slot != cells_of("others.py:small")[0].slot
    for word in ("models n=1", {"label": "models n=1"}):
        [kept] = cells_of(SMALL | {"n": 1}, SMALL | {"n": 2}, exclude=[{"workload": word}])
        assert kept.workload.label == "small n=2"

    (tmp_path / "models.py").write_text("def small(): 'edited'")
    old = results.write(tmp_path / "old", repeats(released))
    new = results.write(tmp_path / "new", repeats(cells_of(SMALL)[0]))
    assert len(compare(read(old), read(new), Limits()).matches) == 1
    assert optlab("recommend", new, "--workload", "models")[0] == 0


def times(name, text):
    return len(re.findall(rf"(?<![\w[-]){re.escape(name)}(?![\w-])", text))


def test_no_refusal_of_two_techniques_names_one_three_times():
    choices = [
        Choice(axis=axis, name=name, label=name, options=technique.with_defaults({}))
        for axis in catalog.AXES
        for name, technique in catalog.techniques(axis).items()
    ]
    repeated = {
        reason
        for a, b in itertools.combinations(choices, 2)
        if (reason := judge(of := cell(**{a.axis: a, b.axis: b}), HOST).reason)
        and len(conflicts_of(of)) < 3  # each conflict has to name both
        and max(times(a.name, reason), times(b.name, reason)) > 2
    }
    assert repeated == set()


def test_an_overrides_error_names_neither_key_nor_value_three_times():
    _, _, err = optlab("plan", "workload.data=absent.txt")
    assert (times("workload.data", err), times("absent.txt", err)) == (1, 2)
