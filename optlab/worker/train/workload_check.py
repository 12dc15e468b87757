"""The job that tries a workload with no technique: its data, its loss, a backward pass, metrics."""

import sys
from typing import Any

import torch

from optlab import catalog
from optlab.catalog.axes import Stage, build_order
from optlab.schema.trial import Choice, Trial
from optlab.worker.meters.devices import choose_device
from optlab.worker.process.child import Job
from optlab.worker.process.host import describe_host
from optlab.worker.process.outcome import classify
from optlab.worker.process.recorder import TrialContext
from optlab.worker.train.build import apply, start
from optlab.worker.train.dry_run import dry_run, first_batch, forward_pass
from optlab.worker.train.evaluation import evaluate

_PRECISIONS = ("fp32", "bf16-mixed", "bf16-true")
"""Some kernels take only half precision, and a workload that uses one has no mistake."""


def check(job: Job) -> dict[str, Any]:
    """Why it fails in each precision. Nothing if it runs in one, or a technique might help."""
    trial, device = Trial.model_validate(job.payload["trial"]), choose_device(job.payload["device"])
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    sys.path[:0] = trial.cell.workload.search_path
    host, reasons = describe_host(device), []
    for name in _PRECISIONS:
        options = catalog.find("precision", name).with_defaults({})
        precision = Choice(axis="precision", name=name, label=name, options=options)
        plain = Trial(cell=trial.cell.replace(choices={"precision": precision}), seed=trial.seed)
        run = None
        try:
            run = start(TrialContext(plain, host, device, scratch=job.scratch))
            if run.trains and not any(param.requires_grad for param in run.model.parameters()):
                return {"reasons": []}  # an adapter would give it something to train
            apply(run, *build_order(last=Stage.FORWARD))
            dry_run(run)
            if run.trains:
                evaluate(run)
                forward_pass(run, first_batch(run)).backward()
            return {"reasons": []}
        except (Exception, SystemExit) as error:
            status, reason = classify(error)
            if status == "oom":  # which techniques are there to cure
                return {"reasons": []}
            reasons.append(reason)
            if run is None:  # it failed before the precision could matter
                break
    return {"reasons": reasons}
