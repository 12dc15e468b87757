"""Running one check, in processes of its own, and judging what came of it."""

from optlab.analysis.fitting import needed_bytes
from optlab.analysis.units import as_bytes, as_loss
from optlab.catalog.host import Host
from optlab.errors import InputError
from optlab.launch.estimate import estimate_cells
from optlab.launch.local import LocalLauncher
from optlab.launch.workers import describe_exit
from optlab.plan.rules import judge
from optlab.plan.selftest import Check, EstimateCheck, JobCheck, TrialCheck
from optlab.schema.result import Result
from optlab.schema.selftest import CheckOutcome, judged
from optlab.schema.trial import Cell, Trial

_LOSS_TOLERANCE = 0.01
_PEAK_TOLERANCE = 0.05


def skipped(check: Check, host: Host) -> CheckOutcome | None:
    """Why this machine cannot run a check, as far as is known before trying."""
    if isinstance(check, EstimateCheck) and host.device not in ("cuda", "cpu"):
        return CheckOutcome(status="skipped", detail=f"there is no estimate for {host.device}")
    if isinstance(check, TrialCheck | EstimateCheck):
        verdict = judge(check.cell, host)
        if verdict.status == "unavailable":
            return CheckOutcome(status="skipped", detail=verdict.reason or "")
    return None


def run_check(check: Check, launcher: LocalLauncher, timeout: float) -> CheckOutcome | None:
    """None if it had not ended after `timeout` seconds."""
    try:
        if isinstance(check, JobCheck):
            return _run_job(check, launcher, timeout)
        if isinstance(check, TrialCheck):
            return _run_trial(check, launcher, timeout)
        assert isinstance(check, EstimateCheck)
        return _compare_estimate(check.cell, launcher, timeout)
    except InputError as error:  # such as the fork server's death; the next check starts another
        return CheckOutcome(status="failed", detail=str(error))


def _run_job(check: JobCheck, launcher: LocalLauncher, timeout: float) -> CheckOutcome | None:
    payload = {"device": launcher.device, "target": check.target, "arguments": check.arguments}
    ended = launcher.workers.run("optlab.worker.selftest.job:run_check", payload, timeout=timeout)
    answer = ended["ranks"][0] if ended["ranks"] else {}
    if "outcome" in answer:
        return CheckOutcome.model_validate(answer["outcome"])
    if ended["stopped"] == "timeout":
        return None
    if ended["stopped"]:
        raise KeyboardInterrupt
    cause = answer.get("error") or answer.get("input_error")
    cause = cause or f"its process {describe_exit(answer['exit_code'])}"
    return CheckOutcome(status="failed", detail=cause, log=ended["log"])


def _run_trial(check: TrialCheck, launcher: LocalLauncher, timeout: float) -> CheckOutcome | None:
    [result] = launcher.complete([Trial(cell=check.cell.with_train(timeout=timeout), seed=0)])
    if result.status == "timeout":
        return None
    if result.status == "unavailable":
        return CheckOutcome(status="skipped", detail=result.reason or "")
    if result.status != "ok":
        return CheckOutcome(
            status="failed", detail=f"{result.status}: {result.reason}", log=result.log
        )
    own = [each for each in result.evidence if each.technique == check.name] or result.evidence
    seen = [x.claim if x.observed == x.claim else f"{x.claim} ({x.observed})" for x in own]
    faults = []
    baseline = check.same_loss_as and _stored(check.same_loss_as, launcher)
    if baseline and (due := baseline.val_loss) and (found := result.val_loss) is not None:
        seen.append(f"loss {as_loss(found)}, and {as_loss(due)} without it")
        if abs(found - due) > _LOSS_TOLERANCE * due:
            faults.append(f"it should not change the loss, but gave {seen[-1]}")
    return judged(faults, "; ".join(seen) or "its trial is ok")


def _compare_estimate(cell: Cell, launcher: LocalLauncher, timeout: float) -> CheckOutcome | None:
    result = _stored(cell, launcher)
    if not (result and result.memory and (measured := result.memory.peak_bytes)):
        return CheckOutcome(status="not run", detail="its trial has measured no peak")
    limited = cell.with_train(timeout=timeout)
    [row] = estimate_cells(launcher.workers, [limited], launcher.host, largest_batch=False)
    if reason := row["memory_reason"]:
        return None if "train.timeout" in reason else CheckOutcome(status="failed", detail=reason)
    error = row["peak_bytes"] / measured - 1
    seen = f"peak {as_bytes(row['peak_bytes'])}, measured {as_bytes(measured)} ({error:+.1%})"
    if result.memory.context_bytes is not None:
        needed = needed_bytes(result.memory.model_dump()) or 0
        seen += f"; needs {as_bytes(row['needed_bytes'])}, measured {as_bytes(needed)}"
    faults = [f"over {_PEAK_TOLERANCE:.0%} off: {seen}"] if abs(error) > _PEAK_TOLERANCE else []
    return judged(faults, seen)


def _stored(cell: Cell, launcher: LocalLauncher) -> Result | None:
    """An earlier check's result, if it was ok. If not, that check says so, and is not repeated."""
    result = launcher.folder.read_result(Trial(cell=cell, seed=0), launcher.listener.warn)
    return result if result and result.status == "ok" else None
