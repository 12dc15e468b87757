"""Cells on a small tied language model, for the techniques that change the model."""

import dataclasses

from support import trials
from support.trials import host

from optlab.plan.rules import judge


def _settings(train=None, shape=None, workload=None, **rest):
    return rest | {
        "workload": workload or {"target": "support.tiny_models:workload", **(shape or {})},
        "train": {"steps": 4, "batch_size": 2, "eval_every": 0, **(train or {})},
    }


def verdict(on=None, **settings):
    """`on` changes facts of the host."""
    return judge(trials.cell(**_settings(**settings)), dataclasses.replace(host(), **(on or {})))


def trial(**settings):
    return trials.trial(**_settings(**settings))


def ok(**settings):
    result = trial(**settings)
    assert result.status == "ok", result.reason
    return result


def failed_claims(**settings):
    result = trial(**settings)
    assert result.status == "inactive", result.reason
    return " | ".join(each.claim for each in result.evidence if not each.holds)
