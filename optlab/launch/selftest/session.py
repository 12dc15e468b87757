"""Running the checks that have not passed yet, within a time that is kept."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from optlab import __version__
from optlab.catalog.host import Host
from optlab.data.inputs import source_digest
from optlab.launch.launcher import Listener
from optlab.launch.local import LocalLauncher
from optlab.launch.selftest.checks import run_check, skipped
from optlab.launch.selftest.machine import code_digest, machine_digest
from optlab.launch.workers import ServerDiedError, Workers
from optlab.plan.selftest import Check, plan_checks
from optlab.schema.result import Provenance
from optlab.schema.selftest import CheckOutcome
from optlab.schema.trial import digest
from optlab.store.folder import ResultFolder, slug

_ORDINARY_START_SECONDS = 10.0
"""A machine that takes longer to start a worker gets as much longer before a check "hangs"."""
_FIRST_TURN = 1 / 3
"""The share of the time after which a check gives way to the others, and is tried again last."""
_RESERVE_SECONDS, _RESERVE_SHARE = 10.0, 0.2
"""Kept back for starting Python and ending the workers, on a slow machine too."""
_OFFLINE = {"HF_HUB_OFFLINE": "1"}
"""Or importing bitsandbytes may look for a kernel on the hub."""
_WAITING = CheckOutcome(status="not run", detail="no time was left for it")


@dataclass
class Findings:
    """What is known so far."""

    code: str
    host: Host | None = None
    """None until a worker has started."""
    outcomes: list[tuple[Check, CheckOutcome]] = field(default_factory=list)
    reused: int = 0
    seconds: float = 0.0
    interrupted: bool = False

    @property
    def counts(self) -> Counter[str]:
        return Counter(outcome.status for _, outcome in self.outcomes)

    @property
    def ok(self) -> bool:
        return self.counts["passed"] > 0 and not self.counts["failed"]


class SelfTest:
    """`changed` hears of the findings after each check, with that check's place among them."""

    def __init__(
        self,
        out: Path,
        device: str,
        seconds: float,
        started: float,
        changed: Callable[[Findings, int | None], None],
    ) -> None:
        self._out, self._device, self._changed = out, device, changed
        self._seconds, self._started = seconds, started
        self._deadline = started + seconds - min(_RESERVE_SECONDS, _RESERVE_SHARE * seconds)
        self._findings = Findings(code_digest())
        self._expired = False

    def run(self) -> Findings:
        # Jobs have timeouts of their own, but importing torch and opening the device have none.
        with Workers(_OFFLINE) as workers:
            left = min(self._deadline - time.monotonic(), threading.TIMEOUT_MAX)
            watchdog = threading.Timer(left, self._expire, [workers])
            watchdog.start()
            try:
                self._run_checks(workers)
            except KeyboardInterrupt:
                self._findings.interrupted = not self._expired
            except ServerDiedError:
                if not self._expired:
                    raise
            finally:
                watchdog.cancel()
        if not self._findings.outcomes:
            self._findings.outcomes = [(check, _WAITING) for check in plan_checks(Host("cpu"))]
        self._report(None)
        return self._findings

    def _expire(self, workers: Workers) -> None:
        self._expired = True
        workers.kill()

    def _run_checks(self, workers: Workers) -> None:
        findings, since = self._findings, time.monotonic()
        findings.host = host = workers.host(self._device)
        slowness = max(1.0, (time.monotonic() - since) / _ORDINARY_START_SECONDS)
        # Other code or another machine gets another folder, so nothing stale is ever found.
        place = digest([findings.code, machine_digest(host, self._device)])
        folder = ResultFolder(self._out / place)
        folder.prepare()
        origin = Provenance(optlab=__version__, source=source_digest())
        launcher = LocalLauncher(folder, host, origin, Listener(), True, workers, self._device)

        findings.outcomes = [
            (check, skipped(check, host) or _stored(folder, check) or _WAITING)
            for check in plan_checks(host)
        ]
        findings.reused = findings.counts["passed"] + findings.counts["measured"]
        self._report(None)
        waiting = deque(
            (index, _FIRST_TURN * self._seconds)
            for index, (_, outcome) in enumerate(findings.outcomes)
            if outcome.status in ("not run", "failed")
        )
        while waiting:
            index, turn = waiting.popleft()
            check = findings.outcomes[index][0]
            limit = slowness * check.limit_seconds
            timeout = min(limit, turn) if waiting else limit
            outcome = run_check(check, launcher, timeout)
            if self._expired:  # it was killed at the deadline, which is no failure of its own
                return
            if outcome is None and timeout < limit:
                waiting.append((index, limit))
                if findings.outcomes[index][1].status == "failed":
                    continue
                detail = f"it was stopped after {timeout:.0f} s, to leave time for the others"
                outcome = CheckOutcome(status="not run", detail=detail)
            elif outcome is None:
                outcome = CheckOutcome(
                    status="failed", detail=f"it had not ended after {limit:.0f} s"
                )
            if outcome.status in ("passed", "measured", "failed"):
                folder.write(_path(folder, check), outcome.model_dump_json())
            findings.outcomes[index] = check, outcome
            self._report(index)

    def _report(self, index: int | None) -> None:
        self._findings.seconds = time.monotonic() - self._started
        self._changed(self._findings, index)


def _path(folder: ResultFolder, check: Check) -> Path:
    return folder.path / "checks" / f"{slug(check.title)}.json"


def _stored(folder: ResultFolder, check: Check) -> CheckOutcome | None:
    """A failure stands until its check has run again. A damaged file counts as none."""
    with suppress(OSError, ValueError):
        return CheckOutcome.model_validate_json(_path(folder, check).read_bytes())
    return None
