"""Running a search's rounds, and keeping its time from the stored results alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from optlab.errors import InputError
from optlab.schema.result import Result
from optlab.schema.trial import Trial

_START_AND_REPORT_SECONDS = 10.0
_PAUSE_SECONDS = 1.0
"""A longer gap between two trials is a stopped search or a queue, and does not count."""


@dataclass
class Ledger:
    complete: Callable[[list[Trial]], list[Result]]
    """Gives every trial its stored result, running those that have none."""
    seconds: float
    """The wall time that the whole search may take."""
    results: dict[str, Result] = field(default_factory=dict)
    spent: float = 0.0
    lanes: float = 1.0
    """The most trials that have been seen to run side by side, on average over a round."""

    @property
    def seconds_left(self) -> float:
        return self.seconds - _START_AND_REPORT_SECONDS - self.spent

    @property
    def steps_trained(self) -> int:
        return sum(len(result.losses) for result in self.results.values())

    def run(self, trials: Sequence[Trial]) -> list[Result]:
        new = {trial.id: trial for trial in trials if trial.id not in self.results}
        results = self.complete(list(new.values())) if new else []
        for result in results:
            if result.stopped_from_outside:
                raise InputError(
                    f"{result.trial.cell.label}: {result.reason}. Finished trials are kept; the "
                    "same command goes on with the search."
                )
            self.results[result.trial.id] = result
        self.spent = _busy_seconds(list(self.results.values()))
        if busy := _busy_seconds(results):
            self.lanes = max(self.lanes, sum(each.wall_seconds or 0 for each in results) / busy)
        return [self.results[trial.id] for trial in trials]

    def wall_seconds(self, each: Sequence[float]) -> float:
        """How long a round of trials takes, given how long each does."""
        return max([sum(each) / self.lanes, *each])


def _busy_seconds(results: list[Result]) -> float:
    """The time during which at least one of these trials was running."""
    ends = ((each.finished_at.timestamp(), each.wall_seconds or 0.0) for each in results)
    busy, until = 0.0, -float("inf")
    for start, end in sorted((end - length, end) for end, length in ends if length):
        since = until if start - until < _PAUSE_SECONDS else start
        busy, until = busy + max(0.0, end - since), max(until, end)
    return busy
