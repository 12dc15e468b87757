"""Giving every trial a stored result, by running only those that are missing."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from optlab.catalog.host import Host
from optlab.launch.listener import Listener
from optlab.plan.rules import judge
from optlab.spec.result import Provenance, Result
from optlab.spec.trial import Trial
from optlab.store import ResultFolder


@dataclass
class Launcher(ABC):
    folder: ResultFolder
    host: Host
    provenance: Provenance
    listener: Listener
    retry: bool

    def complete(self, trials: list[Trial]) -> list[Result]:
        """The results of these trials, in their order. Refused ones get theirs without running."""
        results: dict[str, Result] = {}
        missing: dict[str, Trial] = {}
        for trial in trials:
            stored = self.folder.read_result(trial, self.listener.warn)
            if stored and self.stands(stored):
                results[trial.id] = stored
            elif (verdict := judge(trial.cell, self.host)).status == "runnable":
                missing[trial.id] = trial
            elif stored and stored.status not in ("invalid", "unavailable"):
                results[trial.id] = stored  # another machine's work is never replaced by a refusal
            else:
                refusal = Result(trial=trial, status=verdict.status, reason=verdict.reason)
                results[trial.id] = self.store(refusal)
        self.listener.planned(list(missing.values()), len(results))
        results |= {result.trial.id: result for result in self.launch(list(missing.values()))}
        return [results[trial.id] for trial in trials if trial.id in results]

    def stands(self, result: Result) -> bool:
        """Whether a stored result settles its trial."""
        refused_unseen = result.status == "invalid" and result.host is None
        if result.stopped_from_outside or result.status == "unavailable" or refused_unseen:
            return False
        return result.status == "ok" or not self.retry

    def store(self, result: Result) -> Result:
        result = result.model_copy(update={"provenance": self.provenance})
        self.folder.write_result(result)
        return result

    @abstractmethod
    def launch(self, trials: list[Trial]) -> list[Result]:
        """Run these trials, storing each result as it comes."""
