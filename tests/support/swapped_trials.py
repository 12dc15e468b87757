"""Cells on a small tied language model, for the techniques that change the model."""

import dataclasses
from functools import cache

import torch

from optlab.measure.host import describe_host
from optlab.measure.outcome import run_trial
from optlab.measure.recorder import TrialContext
from optlab.plan.cells import expand
from optlab.plan.rules import judge
from optlab.spec.suite import load_suite
from optlab.spec.trial import Trial

host = cache(lambda device="cpu": describe_host(torch.device(device)))


def cell(train=None, shape=None, workload=None, measure="train", device="cpu", **axes):
    suite = {
        "workload": workload or {"target": "support.tiny_models:workload", **(shape or {})},
        "measure": measure,
        "train": {"steps": 4, "batch_size": 2, "eval_every": 0, **(train or {})},
        "matrix": {axis: [value] for axis, value in axes.items()},
    }
    return expand(load_suite(suite), host(device))[0]


def verdict(on=None, **settings):
    """`on` changes facts of the host."""
    return judge(cell(**settings), dataclasses.replace(host(), **(on or {})))


def trial(device="cpu", **settings):
    chosen = Trial(cell=cell(device=device, **settings), seed=0)
    return run_trial(TrialContext(chosen, host(device), torch.device(device)))


def ok(**settings):
    result = trial(**settings)
    assert result.status == "ok", result.reason
    return result


def failed_claims(**settings):
    result = trial(**settings)
    assert result.status == "inactive", result.reason
    return " | ".join(each.claim for each in result.evidence if not each.holds)
