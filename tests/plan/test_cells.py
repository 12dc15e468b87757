import dataclasses

import pytest

from optlab.catalog.host import Host
from optlab.config.suite import load_suite
from optlab.errors import InputError
from optlab.plan.cells import controls_of, expand, trials_of
from optlab.plan.rules import judge

CPU = Host(device="cpu", packages={"torch": "2", "prodigyopt": "1"}, compiler="g++")
H100 = dataclasses.replace(CPU, device="cuda", device_name="H100", capability=(9, 0))
V100 = dataclasses.replace(H100, device_name="V100", capability=(7, 0))
AXES = {"optimizer": ["adamw", "sgd", "prodigy"], "precision": ["fp32", "bf16-mixed"]}


def cells(host=CPU, **suite):
    return expand(load_suite({"workload": "mlp", **suite}), host)


def labels(**suite):
    return [cell.label for cell in cells(**suite)]


def test_matrix_is_every_combination_less_the_excluded():
    exclude = [{"optimizer": ["sgd", "prodigy"], "precision": "bf16-mixed"}]
    assert len(labels(matrix=AXES)) == 6
    assert labels(matrix=AXES, exclude=exclude) == [
        "adamw / fp32",
        "adamw / bf16-mixed",
        "sgd / fp32",
        "prodigy / fp32",
    ]


def test_vary_changes_one_axis_at_a_time():
    assert labels(vary=AXES) == [
        "adamw / fp32",
        "sgd / fp32",
        "prodigy / fp32",
        "adamw / bf16-mixed",
    ]


def test_exclude_tells_labels_and_options_apart():
    optimizers = [
        {"name": "sgd", "lr": 0.1},
        {"name": "sgd", "lr": 0.2},
        {"name": "sgd", "label": "x"},
    ]
    exclude = [{"optimizer": "x"}, {"optimizer": {"name": "SGD", "lr": "1e-1"}}]
    assert labels(matrix={"optimizer": optimizers}, exclude=exclude) == ["sgd lr=0.2"]


def test_excluding_everything_is_an_error():
    with pytest.raises(InputError, match="leaves no cell"):
        cells(exclude=[{"optimizer": "adamw"}])


def test_too_many_cells_are_refused():
    matrix = {"optimizer": ["sgd"] * 50, "precision": ["fp32"] * 50, "compile": ["eager"] * 50}
    with pytest.raises(InputError, match="125,000 cells"):
        cells(matrix=matrix)


def test_a_cell_entered_twice_runs_twice():
    first, second = cells(matrix={"optimizer": ["adamw", "adamw"]})
    assert (first.label, second.label) == ("adamw", "adamw #2")
    assert first.id != second.id


@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({"matrix": {"optimizer": {"name": "adamw", "label": "mine", "lr": 0.001}}}, True),
        ({"train": {"timeout": 5}}, True),
        ({"matrix": {"optimizer": {"name": "adamw", "lr": 0.002}}}, False),
        ({"train": {"steps": 7}}, False),
        ({"workload": {"name": "mlp", "width": 32}}, False),
        ({"host": H100}, False),
        ({"host": dataclasses.replace(CPU, packages={"torch": "3"})}, False),
    ],
)
def test_an_id_covers_what_decides_the_result(change, same):
    assert (cells(**change)[0].id == cells()[0].id) == same


def test_repeats_are_interleaved_and_the_baseline_is_timed_against_itself():
    made = cells(matrix={"optimizer": ["adamw", "sgd"]})
    order = [(trial.cell.label, trial.seed) for trial in trials_of(made, [0, 1])]
    assert order == [("adamw", 0), ("sgd", 0), ("adamw", 1), ("sgd", 1)]
    assert {(t.cell.label, t.purpose) for t in controls_of(made, [0, 1])} == {("adamw", "control")}


@pytest.mark.parametrize(
    ("axes", "host", "status", "words"),
    [
        ({"precision": "tf32"}, CPU, "unavailable", "needs a CUDA device"),
        ({"precision": "tf32"}, V100, "unavailable", "capability 8.0"),
        ({"precision": "tf32"}, H100, "runnable", ""),
        ({"compile": "cudagraphs"}, CPU, "unavailable", "captures nothing"),
        ({"optimizer": "paged-adamw-8bit"}, CPU, "unavailable", "nothing pages"),
        ({"optimizer": "dadapt-adam"}, CPU, "unavailable", "pip install dadaptation"),
        ({"compile": "inductor"}, dataclasses.replace(CPU, compiler=None), "unavailable", "C++"),
        ({"optimizer": "prodigy", "update": "in-backward"}, H100, "invalid", "every gradient"),
    ],
)
def test_verdicts(axes, host, status, words):
    verdict = judge(cells(host, matrix=axes)[0], host)
    assert verdict.status == status
    assert words in (verdict.reason or "")


def test_a_verdict_gives_every_reason():
    [cell] = cells(
        matrix={"update": "in-backward", "precision": "tf32"}, train={"clip": 1, "accumulation": 2}
    )
    verdict = judge(cell, CPU)
    assert verdict.status == "invalid"
    assert all(word in verdict.reason for word in ("train.clip", "accumulation", "CUDA"))
