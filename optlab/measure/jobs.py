"""The jobs that a worker runs for the parent, which has no torch."""

import dataclasses
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from optlab.measure.devices import choose_device
from optlab.measure.host import describe_host
from optlab.measure.outcome import run_trial
from optlab.measure.recorder import TrialContext
from optlab.measure.worker import Job
from optlab.spec.trial import Choice, Trial
from optlab.targets import load_target


def host(job: Job) -> dict[str, Any]:
    for choice in map(Choice.model_validate, job.payload["imports"]):
        # The user's code may register a dynamo backend. If it fails, its trials will say why.
        sys.path[:0] = choice.search_path
        with suppress(Exception):
            load_target(choice.technique.target)
    return {"host": dataclasses.asdict(describe_host(choose_device(job.payload["device"])))}


def trial(job: Job) -> dict[str, Any]:
    device = choose_device(job.payload["device"])
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    context = TrialContext(
        trial=Trial.model_validate(job.payload["trial"]),
        host=describe_host(device),
        device=device,
        folder=Path(job.payload["folder"]),
        scratch=job.scratch,
        progress=lambda step, loss: job.progress({"step": step, "loss": loss}),
    )
    result = run_trial(context)
    return {"failed": result.status != "ok", "result": result.model_dump(mode="json")}
