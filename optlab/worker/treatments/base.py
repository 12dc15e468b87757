"""The hooks through which a technique takes part in a trial."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from optlab.schema.result import Evidence
from optlab.schema.trial import Choice
from optlab.worker.train.run import Run

Context = AbstractContextManager[Any] | None


class Treatment:
    """Applies one technique, and observes that it took effect. This base does nothing.

    The hooks are listed in the order of their first call. Raise InvalidError or UnavailableError to
    refuse a cell for what only the model or the device shows. Figures, notes and details go to
    `run.recorder`.
    """

    period = 1
    """The period, in steps, of a recurring cost. Speed is measured over whole periods."""
    kept: tuple[str, ...] = ()
    """Names of the attributes that a checkpoint saves and restores."""

    def __init__(self, run: Run, choice: Choice) -> None:
        self.run = run
        self.choice = choice
        self.options: dict[str, Any] = {**choice.options, **choice.technique.fixed}

    def apply(self) -> None:
        """Change the run, at this axis's place in the build order."""

    def watch_dry_run(self) -> Context:
        """Around one eager forward pass, once the model has its final layers."""
        return self.watch_rehearsal()

    def watch_rehearsal(self) -> Context:
        """Another name for `watch_dry_run`, which a plug-in may override in its place."""
        return None

    def ready(self) -> None:
        """The updater exists, and no step has been taken."""

    def buffer_bytes(self) -> int:
        """Device memory that it keeps between steps, beside the weights and the state."""
        return 0

    def evaluation_context(self) -> Context:
        """Around each evaluation. Random state and buffers are restored afterwards."""
        return None

    def before_step(self, step: int) -> None:
        """`step` steps are done. This is timed, so it must not wait for the device."""

    def micro_batch_context(self, last: bool) -> Context:
        """Around a micro-batch's forward and backward passes."""
        return None

    def forward_context(self) -> Context:
        """Around every forward pass, in training and in evaluation."""
        return None

    def before_inspected_update(self) -> None:
        """In a few steps, between backward and the update, with the clock paused."""

    def after_inspected_update(self) -> None:
        """In those steps, after an update that was applied."""

    def curves(self) -> dict[str, Tensor | float]:
        """Values to record after a step. This is timed: return a copy of a tensor, not its item."""
        return {}

    def timing_starts(self) -> None:
        """The untimed steps are over."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps: tensors and plain values."""
        return {name: getattr(self, name) for name in self.kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """After `ready`, once the model and the updater have resumed."""
        for name in self.kept:
            setattr(self, name, state[name])

    def evidence(self) -> list[Evidence]:
        """Checks that the technique took effect. Called once, after the last step."""
        return []

    def saw(self, claim: str, observed: str, holds: bool) -> Evidence:
        """Evidence that reads as "expected <claim>; saw <observed>"."""
        return Evidence(
            technique=self.choice.name, claim=claim, observed=observed, holds=bool(holds)
        )


def in_words(shares: dict[str, float] | dict[str, int]) -> str:
    """Amounts by name as shares: "98% uint8, 2% float32"."""
    total = sum(shares.values())
    ordered = sorted(shares.items(), key=lambda item: -item[1])
    return ", ".join(f"{x / total:.0%} {name}" for name, x in ordered) if total else "none"
