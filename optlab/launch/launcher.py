"""The launcher interface: run the trials that have no stored result, and report progress."""

import math
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from optlab.catalog.host import Host
from optlab.data.inputs import changed
from optlab.launch.shards import ShardKey, place_of
from optlab.plan.rules import judge
from optlab.schema.result import Provenance, Result
from optlab.schema.trial import Trial
from optlab.store import ResultFolder

_MOST_CAUSES_SHOWN = 3


@dataclass(frozen=True)
class Forecast:
    """The trials of a run that follow its next round."""

    trials: int
    seconds_each: float | None = None
    """Their budget, if it is one of time."""
    rough: bool = False
    """The number depends on results that are still to come."""


class Listener:
    """Receives progress callbacks from a launcher. This base class only shows warnings."""

    def expect(self, later: Forecast) -> None:
        """What will follow the next round."""

    def planned(self, missing: list[Trial], stored: int) -> None:
        """A round of trials begins; `stored` more of its trials already have results."""

    def outdated(self, cause: str, results: int) -> None:
        """So many stored results are not reused, because `cause` has changed."""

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
        causes: Counter[str] = Counter()
        checked: dict[Any, bool] = {}
        for trial in filter(self.owns, trials):
            stored = self.folder.read_result(trial, self.listener.warn)
            if stored and (cause := self.changed_since(stored, trial, checked)):
                causes[cause] += 1
            if stored and not cause and self.is_cached(stored, trial):
                results[trial.id] = stored
            elif (verdict := judge(trial.cell, self.host)).status == "runnable":
                missing[trial.id] = trial
                self.outdated[trial.id] = stamp(stored)
            else:
                refusal = Result(trial=trial, status=verdict.status, reason=verdict.reason)
                results[trial.id] = self.refuse(refusal)
        for cause, count in causes.most_common(_MOST_CAUSES_SHOWN):
            self.listener.outdated(cause, count)
        self.listener.planned(list(missing.values()), len(results))
        results |= {result.trial.id: result for result in self.launch(list(missing.values()))}
        return [results[trial.id] for trial in trials if trial.id in results]

    def count_missing(self, trials: list[Trial]) -> int:
        """How many of these trials `complete` would run."""

        def is_missing(trial: Trial) -> bool:
            stored = self.folder.read_result(trial, lambda message: None)
            current = stored and not self.changed_since(stored, trial, {})
            cached = stored and current and self.is_cached(stored, trial)
            return not cached and judge(trial.cell, self.host).status == "runnable"

        return sum(map(is_missing, filter(self.owns, trials)))

    def owns(self, trial: Trial) -> bool:
        """Whether this shard runs a trial.

        All shards tune, and a control goes with its original.
        """
        return self.shard is None or trial.is_preliminary or place_of(trial) in self.shard

    def changed_since(self, result: Result, trial: Trial, checked: dict[Any, bool]) -> str | None:
        """What decided a stored result without being in its id, and has changed."""
        if not (origin := result.provenance) or not _is_final(result):
            return None
        if self.provenance.source and not origin.source:
            self.warn_once(
                f"{self.folder.path}: reusing results from an optlab that did not record its "
                "source. To measure them with this one, choose another folder with --out.",
                about="source",
            )
        elif origin.source != self.provenance.source:
            return "optlab's source"
        allowed, now = result.trial.cell.train.timeout, trial.cell.train.timeout
        if result.status == "timeout" and allowed and (now or math.inf) > allowed:
            return "train.timeout"
        threads = origin.threads or (result.host and result.host.threads)
        chosen_by_torch = trial.cell.device == "cpu" and not trial.cell.train.threads
        shared = self.shard is not None and trial.is_preliminary  # by machines that may differ
        if chosen_by_torch and not shared and threads not in (None, self.host.threads):
            return f"the thread count (from {threads} to {self.host.threads})"
        return changed(result.inputs, trial.cell.search_path, checked)

    def is_cached(self, result: Result, trial: Trial) -> bool:
        """Whether a stored result is one to keep, so that its trial need not run again."""
        return _is_final(result) and (result.status == "ok" or not self.retry)

    def stored_by_another_run(self, trial: Trial) -> Result | None:
        """The result that another run has stored since this one found the trial missing."""
        stored = self.folder.read_result(trial, self.listener.warn)
        is_new = stamp(stored) != self.outdated.get(trial.id)
        return stored if stored and is_new and _is_final(stored) else None

    def store(self, result: Result) -> Result:
        origin = self.provenance.model_copy(update={"threads": self.host.threads})
        result = result.model_copy(update={"provenance": origin})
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
