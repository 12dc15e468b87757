import pytest

from optlab.catalog.host import Host
from optlab.config.suite import load_suite
from optlab.errors import InputError
from optlab.plan.cells import expand
from optlab.plan.rules import judge

HOST = Host("cpu", packages={"schedulefree": "1"})


def cells(*overrides, **suite):
    return expand(load_suite({"workload": "mlp", **suite}, overrides), HOST)


def labels(*overrides, **suite):
    return [cell.label for cell in cells(*overrides, **suite)]


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        ({"train": {"steps": 5, "seconds": 5}}, "train.seconds: a suite has one budget"),
        ({"train": {"samples": 5}, "vary": {"steps": [1, 2]}}, "train.samples: .*vary.steps"),
        ({"train": {"seconds": 0}}, "train.seconds: must be greater than 0"),
        ({"train": {"count_compile": True}}, "train.count_compile: needs a budget"),
        ({"train": {"seconds": 1}, "measure": "inference"}, "train.seconds: is a budget for train"),
        ({"matrix": {"batch_size": [8, 0]}}, "matrix.batch_size.1: must be greater"),
        ({"matrix": {"batch_size": []}}, "matrix.batch_size: needs at least one value"),
        ({"matrix": {"clip": [0, "off"]}}, "matrix.clip.1: is listed twice"),
        ({"matrix": {"schedule": ["cosin"]}}, "matrix.schedule.0.name: .*Did you mean 'cosine'"),
        ({"matrix": {"schedule": [{"warm": 1}]}}, "schedule.0.warm: .*Did you mean 'warmup'"),
        ({"matrix": {"workers": [0, 2]}}, "matrix.workers: cannot be an axis"),
        ({"matrix": {"batchsize": [8]}}, "Did you mean 'batch_size'"),
        ({"matrix": {"clip": [0, 1]}, "measure": "inference"}, "matrix.clip: changes nothing"),
        ({"exclude": {"clip": 1}}, "exclude.clip: is no axis of this suite"),
    ],
)
def test_bad_training_settings_name_their_key(suite, message):
    with pytest.raises(InputError, match=message):
        cells(**suite)


def test_an_override_of_the_budget_replaces_the_suite_s_own():
    [cell] = cells("train.samples=100", train={"steps": 5})
    assert cell.train.steps == 7
    [cell] = cells("train.steps=5", train={"seconds": 9, "count_compile": True})
    assert (cell.train.budget, cell.train.steps) == ("steps", 5)
    assert labels("matrix.steps=[1,2]", train={"epochs": 1}) == ["steps=1", "steps=2"]


def test_an_override_that_an_axis_would_hide_is_refused():
    with pytest.raises(InputError, match=r"Set matrix\.batch_size"):
        cells("train.batch_size=2", matrix={"batch_size": [4, 8]})


def test_samples_count_accumulation_and_ranks():
    matrix = {"accumulation": [1, 4], "parallel": ["single", {"name": "ddp", "ranks": 2}]}
    found = cells(matrix=matrix, train={"samples": 640, "batch_size": 8})
    assert [cell.train.steps for cell in found] == [80, 20, 40, 10]
    assert len({cell.group for cell in found}) == 1


def test_labels_say_what_sets_a_cell_apart():
    schedules = ["cosine", {"name": "cosine", "warmup": 10}, "wsd"]
    assert labels(matrix={"schedule": schedules}) == [
        *("schedule=cosine warmup=0.05", "schedule=cosine warmup=10", "schedule=wsd")
    ]
    vary = {"optimizer": ["adamw", "sgd"], "batch_size": [8, 32], "clip": [0, 0.5]}
    assert labels(vary=vary) == ["adamw", "sgd", "adamw / batch_size=32", "adamw / clip=0.5"]


@pytest.mark.parametrize("train", [{}, {"samples": 64}, {"seconds": 3, "count_compile": True}])
def test_the_resolved_suite_gives_the_same_cells(train):
    matrix = {"batch_size": [4, 8], "schedule": ["constant", "wsd"], "clip": [None, 1]}
    exclude = [{"batch_size": 8, "schedule": "wsd"}]
    suite = load_suite({"workload": "mlp", "matrix": matrix, "train": train, "exclude": exclude})
    assert len(expand(suite, HOST)) == 6
    assert expand(load_suite(suite.resolved()), HOST) == expand(suite, HOST)


def test_a_schedule_that_a_schedule_free_optimizer_would_ignore_is_invalid():
    matrix = {"optimizer": "schedulefree-adamw", "schedule": ["cosine", "wsd", "constant"]}
    statuses = [judge(cell, HOST).status for cell in cells(matrix=matrix)]
    assert statuses == ["runnable", "invalid", "runnable"]
