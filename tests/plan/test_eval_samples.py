import dataclasses
import itertools

import pytest
import torch
from support import toys
from support.trials import context, host
from torch.utils.data import IterableDataset

import optlab
from optlab.config.suite import load_suite
from optlab.plan.budget import measurements, with_steps
from optlab.plan.cells import expand
from optlab.schema.result import Result, Timing
from optlab.worker.process.outcome import run_trial
from optlab.worker.train import build

MLP = {"name": "mlp", "size": "tiny"}


def cells(matrix=None, **train):
    suite = {"workload": MLP, "train": {"eval_samples": "auto", **train}, "matrix": matrix or {}}
    return expand(load_suite(suite), host())


@pytest.mark.parametrize(
    ("train", "matrix", "samples"),
    [
        ({"steps": 200, "batch_size": 32}, {}, 512),  # 6,400 / 4 * 3 / 6 = 800
        ({"steps": 200, "batch_size": 32, "eval_every": 0}, {}, 2048),
        ({"steps": 200, "batch_size": 32, "eval_every": 10}, {}, 128),
        ({"steps": 12, "batch_size": 4}, {}, 16),
        ({}, {"batch_size": [32, 8], "steps": [400, 100]}, 64),
        ({"samples": 6400}, {"batch_size": [8, 32]}, 512),
    ],
)
def test_every_cell_of_a_group_gets_the_same_share(train, matrix, samples):
    made = cells(matrix, **train)
    assert {cell.train.eval_samples for cell in made} == {samples}
    assert made == cells(matrix, **train, eval_samples=samples)
    assert len({cell.group for cell in made}) == 1


@pytest.mark.parametrize(
    ("budget", "figures", "samples"),
    [
        ({"seconds": 60}, {"flops_per_sample": 1e9}, 256),  # 50 a second, so 3,000 / 8
        ({"epochs": 2}, {"samples_per_epoch": 5000}, 1024),
    ],
)
@pytest.mark.parametrize("step_seconds", [0.001, 1.0])
def test_no_timing_decides_the_samples(budget, figures, samples, step_seconds):
    planned = cells({"batch_size": [8, 32]}, **budget)
    timing = Timing(step_seconds=step_seconds, samples_per_step=8)
    results = {
        cell: [Result(trial=each, status="ok", timing=timing, figures=figures) for each in trials]
        for cell, trials in measurements(planned, host()).items()
    }
    assert [cell.train.eval_samples for cell in with_steps(planned, results)] == [samples] * 2


@pytest.mark.parametrize("value", ["all", 0, -1, 1.5, True, [1]])
def test_another_value_is_refused_with_the_choices(value):
    with pytest.raises(optlab.InputError, match=r"train\.eval_samples: must be auto, or a whole"):
        cells(eval_samples=value)


class Stream(IterableDataset):
    def __iter__(self):
        return itertools.islice(toys.points(100), 100)


@pytest.mark.parametrize(
    ("val", "eval_samples", "warns"),
    [(toys.points(100), None, True), (toys.points(100), "auto", False), (Stream(), None, True)],
)
def test_the_warning_comes_before_any_step(monkeypatch, val, eval_samples, warns):
    events = []

    def loss(model, batch):
        if torch.is_grad_enabled():
            events.append("pass")
        return toys.squared_error(model, batch)

    workload = dataclasses.replace(toys.with_loss(loss), val=val)
    monkeypatch.setattr(build, "make_workload", lambda choice, seed: workload)
    made = context(MLP, {"steps": 5, "eval_samples": eval_samples})
    assert run_trial(dataclasses.replace(made, warn=events.append)).status == "ok"
    assert any("Set train.eval_samples to auto" in event for event in events[:2]) == warns
    assert warns or set(events) == {"pass"}
