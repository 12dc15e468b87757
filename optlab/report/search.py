"""Showing the answer of a search."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from optlab.analysis.comparison import Comparison
from optlab.analysis.recommend import Recommendation, recommend
from optlab.analysis.searched import no_winner
from optlab.report.advice import (
    NO_ADVICE,
    advice_as_data,
    dropped_labels,
    print_advice,
    print_reasons,
    search_as_data,
)
from optlab.report.grid import say
from optlab.schema.search import SearchRecord


@dataclass(frozen=True)
class Answer:
    folder: Path
    record: SearchRecord
    advice: Recommendation | None
    """None if no candidate came as far as the final comparison."""

    @classmethod
    def of(cls, folder: Path, comparison: Comparison) -> "Answer":
        [entry, *_] = (*comparison.entries, *comparison.not_run)
        assert entry.run
        assert entry.run.search
        return cls(folder, entry.run.search, next(map(recommend, comparison.groups), None))

    def as_data(self) -> dict[str, Any]:
        if self.advice:
            return advice_as_data(self.advice)
        words = {"verdict": no_winner(self.record), "notes": self.record.notes}
        return NO_ADVICE | words | search_as_data(self.record, None)


def print_answer(answer: Answer, console: Console) -> None:
    if answer.advice:
        print_advice(answer.advice, console)
        return
    say(console, " ".join([no_winner(answer.record), *answer.record.notes]), "bold")
    console.print()
    print_reasons(console, "Why each was dropped", dropped_labels(answer.record))
