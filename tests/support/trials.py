"""Running one cell in this process, which is much quicker than a worker's."""

import gc
import tempfile
from functools import cache
from pathlib import Path

from optlab.config.suite import load_suite
from optlab.plan.cells import expand
from optlab.plan.rules import judge
from optlab.schema.trial import Trial
from optlab.worker.meters.devices import choose_device
from optlab.worker.process.host import describe_host
from optlab.worker.process.outcome import run_trial
from optlab.worker.process.recorder import TrialContext

GPT = {"name": "gpt", "size": "tiny"}


@cache
def host(device="cpu"):
    return describe_host(choose_device(device))


def cell(workload=GPT, train=None, measure=None, device="cpu", **axes):
    suite = {
        "workload": workload,
        "measure": measure,
        "train": {"steps": 12, "batch_size": 4, "eval_samples": 16, **(train or {})},
        "matrix": {axis: [value] for axis, value in axes.items()},
    }
    return expand(load_suite(suite), host(device))[0]


def verdict(*args, **settings):
    made = cell(*args, **settings)
    return judge(made, host(made.device))


def context(*args, seed=0, folder=None, scratch=None, **settings):
    made = cell(*args, **settings)
    device = choose_device(made.device)
    planned = Trial(cell=made, seed=seed)
    return TrialContext(planned, host(made.device), device, folder=folder, scratch=scratch)


def trial(*args, **settings):
    """The cell's Result. The planner is not asked, so a cell that it would refuse runs too."""
    # A real trial has a new process. Here an earlier one's garbage, freed in a step, would be
    # taken off its peak. Freezing costs nothing, where collecting takes longer than most trials.
    gc.freeze()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return run_trial(context(*args, scratch=Path(scratch), **settings))
    finally:
        gc.unfreeze()
