"""Many trials in one set of ranks, which import each library once."""

import dataclasses
import importlib
from contextlib import ExitStack
from pathlib import Path

from support.trials import host

from optlab.launch.attempt import merge_ranks
from optlab.launch.workers import Workers
from optlab.schema.result import Result
from optlab.schema.trial import Trial
from optlab.worker.meters.devices import choose_device
from optlab.worker.process.jobs import take_rank
from optlab.worker.process.outcome import run_trial
from optlab.worker.process.recorder import TrialContext


def run_ranked(cases, ranks=2, device="cpu", timeout=900):
    """Results by name. A case is a cell, or a mapping with `cell` and `patch` or `folder`.

    `patch` names a context manager of support.rank_faults, which each rank runs the trial in.
    """
    cases = [(k, v if isinstance(v, dict) else {"cell": v}) for k, v in cases.items()]
    orders = [case | {"cell": case["cell"].model_dump(mode="json")} for _, case in cases]
    payload = {"cases": orders, "device": device}
    with Workers() as workers:
        ended = workers.run("support.ranked:job", payload, ranks=ranks, timeout=timeout)
    answers = sorted(ended["ranks"], key=lambda answer: answer["rank"])
    assert [("results" in answer) for answer in answers] == [True] * ranks, ended
    results = {}
    for (name, _), *each in zip(cases, *(answer["results"] for answer in answers), strict=True):
        failed = [one for one in each if one["status"] not in ("ok", "inactive")]
        results[name] = Result.model_validate(failed[0] if failed else merge_ranks(each))
    return results


def job(job):
    device, ranks = take_rank(job, choose_device(job.payload["device"]))
    results = []
    for case in job.payload["cases"]:
        context = TrialContext(
            Trial.model_validate({"cell": case["cell"], "seed": 0}),
            host(device.type),
            device,
            ranks=dataclasses.replace(ranks, _total_threads=[]),
            folder=Path(case["folder"]) if "folder" in case else None,
            scratch=job.scratch,
        )
        with ExitStack() as stack:
            if "patch" in case:
                faults = importlib.import_module("support.rank_faults")
                stack.enter_context(getattr(faults, case["patch"])())
            results.append(run_trial(context).model_dump(mode="json"))
    return {"results": results}
