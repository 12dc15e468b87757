"""One attempt at one trial. However it ends, it gives a Result."""

import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from optlab.launch.workers import ServerDiedError, Workers
from optlab.spec.result import Result
from optlab.spec.trial import Trial

_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def attempt(
    workers: Workers,
    trial: Trial,
    device: str,
    folder: Path,
    progress: Callable[[dict[str, Any]], None],
) -> Result:
    started = time.monotonic()
    payload = {"trial": trial.model_dump(mode="json"), "device": device, "folder": str(folder)}
    last_step = 0

    def note_progress(update: dict[str, Any]) -> None:
        nonlocal last_step
        last_step = update["step"]
        progress(update)

    try:
        ended = workers.run(
            "optlab.measure.jobs:trial",
            payload,
            timeout=trial.cell.train.timeout,
            progress=note_progress,
        )
    except ServerDiedError as error:
        if error.exit_code >= 0:
            raise
        ranks = [{"rank": 0, "exit_code": error.exit_code}]
        ended = {"ranks": ranks, "stopped": None, "oom_killed": False, "log": ""}
    fields = {"trial": trial, "wall_seconds": time.monotonic() - started, "log": ended["log"]}
    return Result.model_validate(_outcome(ended, trial, last_step) | fields)


def _outcome(ended: dict[str, Any], trial: Trial, step: int) -> dict[str, Any]:
    ranks = ended["ranks"]
    # The first rank to fail has the cause; the others then fail for want of it.
    failures = [rank for rank in ranks if rank.get("failed") or "exit_code" in rank]
    answer = failures[0] if failures else min(ranks, key=lambda rank: rank["rank"], default={})
    if "result" in answer:
        return answer["result"]
    when = f"after step {step}" if step else "before its first step"
    if ended["stopped"] == "timeout":
        reason = f"it passed train.timeout, {trial.cell.train.timeout:g} s, {when}"
        return {"status": "timeout", "reason": reason}
    if ended["stopped"]:
        return {"status": "crashed", "reason": f"interrupted {when}", "stopped_from_outside": True}
    if "exit_code" not in answer:
        return {"status": "crashed", "reason": answer.get("error") or answer["input_error"]}
    code = answer["exit_code"]
    if code >= 0:
        return {"status": "crashed", "reason": f"its process exited with status {code} {when}"}
    if -code == signal.SIGKILL and ended["oom_killed"]:
        return {"status": "oom", "reason": f"the kernel killed it for want of memory {when}"}
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return {
        "status": "crashed",
        "reason": f"its process was killed by {name} {when}",
        "stopped_from_outside": -code in _FROM_OUTSIDE,
    }
