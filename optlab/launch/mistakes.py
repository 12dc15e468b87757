"""Finding a mistake in the user's workload once, so that its other trials need not meet it.

The first trial serves as the check, so a sound workload costs nothing. Only if that trial fails
before its first step does a worker try the workload alone, to see whether a technique is to blame.
"""

import re
import threading
from contextlib import suppress
from typing import Any

from optlab.errors import InputError
from optlab.launch.launcher import Listener
from optlab.launch.workers import Workers
from optlab.schema.result import Result
from optlab.schema.trial import Trial

_JOB = "optlab.worker.train.workload_check:check"


class Mistakes:
    def __init__(self) -> None:
        self._suspects: dict[tuple[Any, ...], Result] = {}
        self._confirmed: dict[tuple[Any, ...], bool] = {}
        self._lock = threading.Lock()

    def note(self, result: Result) -> None:
        """Take in the result of a trial that ran."""
        key = _key(result.trial)
        if result.losses:
            self._confirmed[key] = False
        elif (
            result.trial.cell.workload.target
            and result.status in ("crashed", "invalid")
            and result.host
            and not result.stopped_from_outside
        ):
            self._suspects.setdefault(key, result)

    def refusal(
        self, trial: Trial, workers: Workers, device: str, listener: Listener
    ) -> Result | None:
        """A result in place of a trial that would only repeat the mistake."""
        if (first := self._suspects.get(key := _key(trial))) is None:
            return None
        label = trial.cell.workload.label
        with self._lock:
            if key not in self._confirmed:
                self._confirmed[key] = _fails_alone(first, workers, device)
                if self._confirmed[key]:
                    listener.warn(
                        f"The workload {label} fails with no technique applied, so its other "
                        f"trials are not started: {first.reason}"
                    )
        if not self._confirmed[key]:
            return None
        reason = f"not started, as the workload has a mistake: {first.reason}"
        # With the first trial's host and inputs, it is kept for as long as that one is.
        return Result(
            trial=trial, status=first.status, reason=reason, host=first.host, inputs=first.inputs
        )


def _key(trial: Trial) -> tuple[Any, ...]:
    """All that the check keeps of a cell."""
    cell, train = trial.cell, trial.cell.train
    data = (train.batch_size, train.eval_batch_size, train.workers)
    return cell.workload.id, cell.measure.id, cell.choices["parallel"].id, train.init_digest, *data


def _fails_alone(first: Result, workers: Workers, device: str) -> bool:
    """With another seed, so that one bad batch does not stand for all."""
    trial = Trial(cell=first.trial.cell, seed=first.trial.seed ^ 1)
    payload = {"trial": trial.model_dump(mode="json"), "device": device}
    with suppress(InputError):  # the check itself died, and shows nothing
        reasons = workers.call(_JOB, payload, trial.cell.train.timeout)["reasons"]
        return _without_numbers(first.reason or "") in map(_without_numbers, reasons)
    return False


def _without_numbers(reason: str) -> str:
    return re.sub(r"\d+", "", reason)
