"""The launcher interface: run the trials that have no stored result, and report progress."""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from optlab.catalog.host import Host
from optlab.data.inputs import changed
from optlab.launch.shards import ShardKey, place_of
from optlab.plan.rules import judge
from optlab.schema.result import Provenance, Result
from optlab.schema.trial import Trial
from optlab.store import ResultFolder


class Listener:
    """Receives progress callbacks from a launcher. This base class only shows warnings."""

    def planned(self, missing: list[Trial], stored: int) -> None:
        """A round of trials begins; `stored` more of its trials already have results."""

    def stage(self, name: str, leader: str | None, seconds_left: float) -> None:
        """A search enters its next stage."""

    def started(self, trial: Trial) -> None:
        pass

    def progressed(self, trial: Trial, step: int, loss: float | None) -> None:
        pass

    def finished(self, result: Result) -> None:
        pass

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)


def stamp(result: Result | None) -> str | None:
    """A timestamp that distinguishes different results of the same trial."""
    return result.finished_at.isoformat() if result else None


@dataclass
class Launcher(ABC):
    folder: ResultFolder
    host: Host
    provenance: Provenance
    listener: Listener
    retry: bool
    shard: frozenset[ShardKey] | None = field(default=None, kw_only=True)
    """The slots and seeds of this run's trials, if it runs only one shard."""
    outdated: dict[str, str | None] = field(default_factory=dict, kw_only=True)
    """For each missing trial, the stamp of the stored result that is to be replaced."""
    _warned: set[str] = field(default_factory=set, init=False)

    def warn_once(self, message: str, about: str) -> None:
        if about not in self._warned:
            self._warned.add(about)
            self.listener.warn(message)

    def complete(self, trials: list[Trial]) -> list[Result]:
        """The results of these trials, in order. Invalid and unavailable ones are not run.

        Other shards' trials are left out.
        """
        results: dict[str, Result] = {}
        missing: dict[str, Trial] = {}
        for trial in filter(self.owns, trials):
            stored = self.folder.read_result(trial, self.listener.warn)
            if stored and self.is_cached(stored, trial):
                results[trial.id] = stored
            elif (verdict := judge(trial.cell, self.host)).status == "runnable":
                missing[trial.id] = trial
                self.outdated[trial.id] = stamp(stored)
            else:
                refusal = Result(trial=trial, status=verdict.status, reason=verdict.reason)
                results[trial.id] = self.refuse(refusal)
        self.listener.planned(list(missing.values()), len(results))
        results |= {result.trial.id: result for result in self.launch(list(missing.values()))}
        return [results[trial.id] for trial in trials if trial.id in results]

    def owns(self, trial: Trial) -> bool:
        """Whether this shard runs a trial.

        All shards tune, and a control goes with its original.
        """
        return self.shard is None or trial.is_preliminary or place_of(trial) in self.shard

    def is_cached(self, result: Result, trial: Trial) -> bool:
        """Whether a stored result is still valid, so that its trial need not run again."""
        if changed(result.inputs, trial.cell.search_path):
            return False
        allowed, now = result.trial.cell.train.timeout, trial.cell.train.timeout
        if result.status == "timeout" and trial.purpose == "calibrate" and allowed != now:
            return False  # a search that is given more time waits longer for a compiler
        return _is_final(result) and (result.status == "ok" or not self.retry)

    def stored_by_another_run(self, trial: Trial) -> Result | None:
        """The result that another run has stored since this one found the trial missing."""
        stored = self.folder.read_result(trial, self.listener.warn)
        is_new = stamp(stored) != self.outdated.get(trial.id)
        return stored if stored and is_new and _is_final(stored) else None

    def store(self, result: Result) -> Result:
        result = result.model_copy(update={"provenance": self.provenance})
        self.folder.write_result(result)
        return result

    def refuse(self, refusal: Result) -> Result:
        """Store an invalid or unavailable result, unless another machine has stored a real one."""
        with self.folder.claim(refusal.trial.id, self.listener.warn) as held:
            stored = self.folder.read_result(refusal.trial, self.listener.warn)
            if stored and stored.status not in ("invalid", "unavailable"):
                return stored
            return self.store(refusal) if held else refusal

    @abstractmethod
    def launch(self, trials: list[Trial]) -> list[Result]:
        """Run these trials, storing each result as it comes."""


def _is_final(result: Result) -> bool:
    refused_by_planner = result.status == "invalid" and result.host is None
    return not (result.stopped_from_outside or result.status == "unavailable" or refused_by_planner)
