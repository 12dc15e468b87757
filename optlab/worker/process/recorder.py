"""A trial's measurements so far. They survive a failure, so partial curves are kept."""

from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from optlab.catalog.host import Host
from optlab.schema.result import Evidence, Memory, Series, Timing
from optlab.schema.trial import Trial
from optlab.worker.process.input_watch import InputWatch
from optlab.worker.process.ranks import Ranks


@dataclass
class Recorder:
    """The measured fields of a Result, while they are being filled."""

    lr: float | None = None
    val_loss: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    emulated: bool = False
    timing: Timing | None = None
    memory: Memory | None = None
    losses: "array[float]" = field(default_factory=lambda: array("d"))
    curves: dict[str, dict[int, float]] = field(default_factory=dict)
    figures: dict[str, float | None] = field(default_factory=dict)
    evidence: list[Evidence] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    def point(self, curve: str, step: int, value: float) -> None:
        self.curves.setdefault(curve, {})[step] = value

    def fields(self) -> dict[str, Any]:
        curves = {
            name: Series(steps=list(points), values=list(points.values()))
            for name, points in self.curves.items()
        }
        return vars(self) | {"losses": self.losses.tolist(), "curves": curves}


@dataclass(frozen=True)
class TrialContext:
    """The argument of a measure's function."""

    trial: Trial
    host: Host
    device: torch.device
    recorder: Recorder = field(default_factory=Recorder)
    inputs: InputWatch = field(default_factory=InputWatch)
    ranks: Ranks = field(default_factory=Ranks)
    applied: set[str] = field(default_factory=set)
    """The axes whose treatments have been applied."""
    folder: Path | None = None
    """The results folder, where there is one."""
    scratch: Path | None = None
    """A temporary folder that the trial's ranks share, and that is removed however it ends."""
    progress: Callable[[int, float | None], None] = lambda step, loss: None
    warn: Callable[[str], None] = lambda message: None
    """Shows the user a warning while the trial runs."""
    saving: Callable[[], None] = lambda: None
    """Tells the supervisor that a trial which it stopped is saving, and needs time."""

    def watching_inputs(self) -> AbstractContextManager[None]:
        """Record what the trial reads, if any of its code is the user's own."""
        cell = self.trial.cell
        if not cell.search_path:
            return nullcontext()
        own = (choice for choice in (cell.workload, *cell.choices.values()) if choice.target)
        options = [value for choice in own for value in choice.options.values()]
        return self.inputs.watching(cell.search_path[0], options)
