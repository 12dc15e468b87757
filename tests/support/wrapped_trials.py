"""Cells on a small regression, for the techniques that wrap the optimizer."""

from functools import cache

import torch

from optlab.measure.host import describe_host
from optlab.measure.outcome import run_trial
from optlab.measure.recorder import TrialContext
from optlab.plan.cells import expand
from optlab.plan.rules import judge
from optlab.spec.suite import load_suite
from optlab.spec.trial import Trial

CPU = torch.device("cpu")
host = cache(lambda: describe_host(CPU))


def cell(train=None, shape=None, **axes):
    suite = {
        "workload": {"target": "support.wrapped:regression", **(shape or {})},
        "train": {"steps": 12, "batch_size": 4, **(train or {})},
        "matrix": {axis: [value] for axis, value in axes.items()},
    }
    return expand(load_suite(suite), host())[0]


def verdict(**settings):
    return judge(cell(**settings), host())


def trial(**settings):
    return run_trial(TrialContext(Trial(cell=cell(**settings), seed=0), host(), CPU))
