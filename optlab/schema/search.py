"""The stored answer of `optlab search`."""

from pydantic import Field

from optlab.schema.settings import Record
from optlab.schema.trial import Cell

FINAL_SUITE = "final.yaml"
"""In the search's folder: the suite that repeats its final comparison."""


class RacePoint(Record):
    """An update rule's best loss at one budget."""

    label: str
    share: float
    """Of the suite's budget."""
    steps: int
    loss: float


class Dropped(Record):
    cell: Cell
    why: str


class Interval(Record):
    """An estimate with its 95% interval, which one seed does not give."""

    value: float
    low: float | None = None
    high: float | None = None


class SearchRecord(Record):
    """Cells are named by their ids, and are those of the run that holds this record."""

    equal_time: bool
    seconds_given: float
    memory_bytes: int | None = None
    winner: str | None = None
    loss_gap: Interval | None = None
    """The winner's final loss minus the baseline's."""
    speedup: Interval | None = None
    """The baseline's time to its final loss, over the winner's time to that loss."""
    steps_to_target: int | None = None
    """The length of the winner's complete schedule that meets that loss."""
    as_good: list[str] = Field(default_factory=list)
    open: list[str] = Field(default_factory=list)
    """Finalists that could still be better than the winner."""
    dropped: list[Dropped] = Field(default_factory=list)
    race: list[RacePoint] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    cut_short: bool = False
    """More time would have tried more candidates or seeds."""
    trials: int = 0
    steps_trained: int = 0
    seconds: float = 0.0
    """The wall time that its trials took."""
