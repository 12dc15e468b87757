"""Cells on a small regression, for the techniques that wrap the optimizer."""

from support import trials


def _on_regression(function):
    def call(train=None, shape=None, **axes):
        workload = {"target": "support.wrapped:regression", **(shape or {})}
        return function(workload, {"eval_samples": None, **(train or {})}, **axes)

    return call


cell, verdict, trial = map(_on_regression, (trials.cell, trials.verdict, trials.trial))
host = trials.host
