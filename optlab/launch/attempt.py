"""Running one trial once, and turning any way in which it ends into a Result."""

import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from optlab.errors import UnavailableError
from optlab.launch.provenance import edits
from optlab.launch.workers import ServerDiedError, Workers, describe_exit
from optlab.schema.result import Result
from optlab.schema.trial import Trial

_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
ResultFields = dict[str, Any]


def attempt(
    workers: Workers,
    trial: Trial,
    device: str,
    folder: Path,
    progress: Callable[[dict[str, Any]], None],
) -> Result:
    if changes := edits(trial.cell):
        reason = f"since the run began, {'; '.join(changes)}. Run the suite again."
        return Result(trial=trial, status="unavailable", reason=reason)
    started = time.monotonic()
    payload = {"trial": trial.model_dump(mode="json"), "device": device, "folder": str(folder)}
    last_step = 0

    def note_progress(update: dict[str, Any]) -> None:
        nonlocal last_step
        last_step = update.get("step", last_step)
        progress(update)

    try:
        ended = workers.run(
            "optlab.worker.process.jobs:trial",
            payload,
            timeout=trial.cell.train.timeout,
            ranks=trial.processes,
            progress=note_progress,
        )
    except UnavailableError as error:
        return Result(trial=trial, status="unavailable", reason=str(error))
    except ServerDiedError as error:
        if error.exit_code >= 0:
            raise
        ranks = [{"rank": 0, "exit_code": error.exit_code}]
        ended = {"ranks": ranks, "stopped": None, "oom_killed": False, "log": ""}
    fields = {"trial": trial, "wall_seconds": time.monotonic() - started, "log": ended["log"]}
    return Result.model_validate(_outcome(ended, trial, last_step) | fields)


def _outcome(ended: dict[str, Any], trial: Trial, step: int) -> dict[str, Any]:
    ranks = ended["ranks"]
    # The first rank to fail has the cause. The others fail only because it is gone.
    failures = [rank for rank in ranks if rank.get("failed") or "exit_code" in rank]
    if not failures and len(ranks) == trial.processes:
        return merge_ranks([rank["result"] for rank in sorted(ranks, key=lambda x: x["rank"])])
    if not ended["stopped"]:
        # A dead rank's peers may report closed connections before its exit is noticed.
        failures.sort(key=lambda rank: ("exit_code" not in rank, _is_connection_error(rank)))
    answer: dict[str, Any] = failures[0] if failures else {"error": "a rank gave no result"}
    result = answer.get("result", {})
    timed_out = ended["stopped"] == "timeout"
    if result and not (timed_out and result["stopped_from_outside"]):
        return result
    when = f"after step {step}" if step else "before its first step"
    if timed_out:
        when = result["reason"].removeprefix("interrupted ") if result else when
        reason = f"it passed train.timeout, {trial.cell.train.timeout:g} s, {when}"
        return result | {"status": "timeout", "reason": reason, "stopped_from_outside": False}
    if ended["stopped"]:
        return {"status": "crashed", "reason": f"interrupted {when}", "stopped_from_outside": True}
    if "exit_code" not in answer:
        return {"status": "crashed", "reason": answer.get("error") or answer["input_error"]}
    code = answer["exit_code"]
    process = f"the process of rank {answer['rank']}" if trial.processes > 1 else "its process"
    if -code == signal.SIGKILL and ended["oom_killed"]:
        return {"status": "oom", "reason": f"the kernel killed it for lack of memory {when}"}
    return {
        "status": "crashed",
        "reason": f"{process} {describe_exit(code)} {when}",
        "stopped_from_outside": -code in _FROM_OUTSIDE,
    }


def _is_connection_error(rank: dict[str, Any]) -> bool:
    reason = rank.get("result", {}).get("reason") or rank.get("error") or ""
    return any(words in reason for words in ("closed by peer", "reset by peer", "Broken pipe"))


def merge_ranks(results: list[ResultFields]) -> ResultFields:
    """Rank 0's result with the slowest rank's speed, the largest memory, and any failed evidence.

    The results are in the order of their ranks, and each is ok or inactive.
    """
    merged = dict(results[0])
    if len(results) == 1:
        return merged
    if timings := [result["timing"] for result in results if result["timing"]]:
        merged["timing"] = max(timings, key=lambda timing: timing["step_seconds"] or 0.0)
    if memories := [result["memory"] for result in results if result["memory"]]:
        merged["memory"] = _largest(memories)
    merged["inputs"] = {k: x for result in results for k, x in result["inputs"].items()}
    merged["notes"] = list(dict.fromkeys(note for result in results for note in result["notes"]))
    inactive = [rank for rank, result in enumerate(results) if result["status"] != "ok"]
    if inactive and (rank := inactive[0]):
        merged |= {key: results[rank][key] for key in ("status", "evidence")}
        merged["reason"] = f"On rank {rank}, {results[rank]['reason']}"
    return merged


def _largest(memories: list[ResultFields]) -> ResultFields:
    largest = dict(max(memories, key=lambda memory: memory["state_bytes"] or 0))
    for key in largest:
        if sizes := [memory[key] for memory in memories if isinstance(memory[key], int)]:
            largest[key] = max(sizes)
    return largest
