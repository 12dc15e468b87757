"""The worker's job that runs one check."""

from typing import Any

import torch

from optlab.targets import load_target
from optlab.worker.meters.devices import choose_device
from optlab.worker.process.child import Job


def run_check(job: Job) -> dict[str, Any]:
    device = choose_device(job.payload["device"])
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    outcome = load_target(job.payload["target"])(device, *job.payload["arguments"])
    return {"outcome": outcome.model_dump()}
