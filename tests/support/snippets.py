"""Cells and their trials, for the tests of the code that `recommend` prints."""

import pytest
import torch
from support import results, snippet_model
from support.trials import host

from optlab import catalog
from optlab.analysis.recommend import recommend
from optlab.analysis.snippet import write_snippet
from optlab.config.suite import load_suite
from optlab.plan.cells import expand
from optlab.plan.rules import judge
from optlab.report.advice import code_for
from optlab.schema.trial import Trial
from optlab.worker.process.outcome import run_trial
from optlab.worker.process.recorder import TrialContext

CPU = torch.device("cpu")
SEED = 3
WSD = {"name": "wsd", "warmup": 2, "decay": 0.5, "min_ratio": 0.1}
OWN = {"lr": 0.05, "note": '\'); raise SystemExit(\'\n"""'}
GROUPS = {"embeddings": {"lr_scale": 10}, "blocks.0.*": {"lr_scale": 0.5}}
COMBINATIONS = {
    "bf16-clipped": {"precision": "bf16-mixed", "train": {"clip": 0.5, "schedule": WSD}},
    "fp16-skips": {
        "precision": {"name": "fp16-mixed", "init_scale": 2.0**20},
        "train": {"clip": 0.5, "accumulation": 2},
    },
    "bf16-true": {"precision": "bf16-true", "optimizer": "compact-adamw"},
    "schedule-free": {"optimizer": "schedulefree-adamw", "train": {"schedule": {"warmup": 3}}},
    "galore-master": {
        "optimizer": {"name": "galore-adamw", "update_proj_gap": 3, "target_modules": ["up"]},
        "precision": "bf16-master",
    },
    "master": {"precision": "bf16-master", "optimizer": "schedulefree-adamw"},
    "master-skips": {
        "precision": {"name": "fp16-master", "init_scale": 2.0**20},
        "train": {"clip": 0.5},
    },
    "in-backward": {"update": "in-backward", "precision": "bf16-master"},
    "lora": {"adapter": {"name": "lora", "cast_frozen": True}, "precision": "bf16-mixed"},
    "qlora": {"adapter": "lora", "layers": "nf4", "checkpointing": "recompute"},
    "qat": {"layers": {"name": "qat-int8", "bits": 4, "start_step": 4}},
    "bitnet": {"layers": {"name": "bitnet", "exclude": ["up"]}},
    "embedding": {"layers": "bnb-embedding", "optimizer": "adamw-8bit"},
    "compiled": {"compile": "aot-eager"},
    "own-module": {"optimizer": {"target": "support.snippet_model:Descent", **OWN}},
    "own-file": {"optimizer": {"target": f"{snippet_model.__file__}:Descent", **OWN}},
    "own-schedule-free": {"optimizer": {"target": "schedulefree:AdamWScheduleFree", "lr": 0.01}},
    "groups": {"optimizer": {"name": "muon", "param_groups": GROUPS}},
    "own-groups-wrapped": {
        "optimizer": {"target": "support.snippet_model:ByName", "param_groups": GROUPS},
        "update": "in-backward",
        "precision": "bf16-master",
    },
    "as-written": {
        "workload": "make_unusual",
        "checkpointing": {"name": "recompute", "every": 2},
        "train": {"accumulation": 2},
    },
}


def cell_of(train=None, workload="make", **axes):
    suite = {
        "workload": {"target": f"support.snippet_model:{workload}"},
        "train": {"steps": 10, "batch_size": 16, "eval_batch_size": 64, "eval_every": 0}
        | (train or {}),
        "matrix": {axis: [value] for axis, value in axes.items()},
    }
    return expand(load_suite(suite), host())[0]


def techniques():
    """Every technique that has code. Those of the parallel axis are named as left out."""
    for axis in (axis for axis in catalog.AXES if axis != "parallel"):
        yield from ((axis, entry) for entry in catalog.techniques(axis).values())


def runnable_cell(axis, value):
    """The technique by itself, or beside the first that it needs, as nf4 needs an adapter."""
    partners = ({other: entry.name} for other, entry in techniques() if other != axis)
    for partner in ({}, *partners):
        cell = cell_of(**partner, **{axis: value})
        if judge(cell, host()).status != "invalid":
            return cell
    pytest.skip("it does not train")


def measure(cell, folder, framework="torch"):
    """The cell's trial, and the code that `recommend` gives for it."""
    if (verdict := judge(cell, host())).status == "unavailable":
        pytest.skip(verdict.reason)
    measured = run_trial(TrialContext(Trial(cell=cell, seed=SEED), host(), CPU, scratch=folder))
    assert measured.status in ("ok", "inactive"), measured.reason
    # Ten steps are too few for some to show their effect, and to win.
    code = write_snippet(cell, framework=framework).code
    if measured.status == "ok":
        [group] = results.read(results.write(folder / "out", [measured])).groups
        code = code_for(recommend(group), framework)
    return measured, code
