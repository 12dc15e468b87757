"""The jobs that a worker runs for the parent, which has no torch."""

import dataclasses
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from optlab.catalog.traits import Trait
from optlab.schema.trial import Choice, Trial
from optlab.targets import load_target
from optlab.worker.meters.devices import choose_device
from optlab.worker.process import torchrun_store
from optlab.worker.process.child import Job
from optlab.worker.process.host import describe_host
from optlab.worker.process.outcome import run_trial
from optlab.worker.process.ranks import Ranks, join
from optlab.worker.process.recorder import TrialContext


def host(job: Job) -> dict[str, Any]:
    return {"host": dataclasses.asdict(describe_host(choose_device(job.payload["device"])))}


def backends(job: Job) -> dict[str, Any]:
    for choice in map(Choice.model_validate, job.payload["imports"]):
        # The user's code may register a dynamo backend. If it fails, its trials will say why.
        sys.path[:0] = choice.search_path
        with suppress(Exception, SystemExit):
            load_target(choice.technique.target)
    return {"backends": torch.compiler.list_backends(exclude_tags=())}


def trial(job: Job) -> dict[str, Any]:
    planned = Trial.model_validate(job.payload["trial"])
    device, ranks = choose_device(job.payload["device"]), Ranks()
    if (
        Trait.DISTRIBUTED in planned.cell.choices["parallel"].traits
        and planned.purpose != "estimate"
    ):
        device, ranks = take_rank(job, device)
    elif device.type != "cpu":
        torch.accelerator.set_device_index(device.index)

    def progress(step: int, loss: float | None) -> None:
        if ranks.rank == 0:
            job.progress({"step": step, "loss": loss})

    context = TrialContext(
        trial=planned,
        host=describe_host(device),
        device=device,
        ranks=ranks,
        folder=Path(job.payload["folder"]),
        scratch=job.scratch,
        progress=progress,
        warn=lambda message: job.progress({"warning": message}),
        saving=lambda: job.progress({"saving": True}),
    )
    result = run_trial(context)
    # An inactive trial ran to its end, so no other rank is left waiting for this one.
    failed = result.status not in ("ok", "inactive")
    return {"failed": failed, "result": result.model_dump(mode="json")}


def take_rank(job: Job, device: torch.device) -> tuple[torch.device, Ranks]:
    """Join the job's process group. Each rank takes an accelerator, starting from `device`."""
    store: dist.Store
    if turn := job.payload.get("torchrun"):
        torchrun_store.exit_when_set(f"failed/{turn}")
        store = torchrun_store.connect(f"group/{turn}")
    else:
        # DeepSpeed reads these, as may a user's code.
        os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(job.rank)))
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(job.ranks)))
        store = dist.FileStore(str(job.scratch / "rendezvous"), job.ranks)
    if device.type != "cpu":
        count = torch.get_device_module(device).device_count()
        index = (device.index + int(os.environ["LOCAL_RANK"])) % count
        os.environ["LOCAL_RANK"] = str(index)  # which DeepSpeed takes as its device
        device = torch.device(device.type, index)
        torch.accelerator.set_device_index(index)
    return device, join(store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), device)
