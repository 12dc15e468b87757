"""The axes of a suite's matrix. Everything that lists or orders axes reads this table."""

from dataclasses import dataclass
from enum import IntEnum, auto

from optlab.catalog import (
    adapter,
    checkpointing,
    compilers,
    cross_entropy,
    layers,
    optimizers,
    parallel,
    precision,
    update,
)
from optlab.catalog.technique import Technique


class Stage(IntEnum):
    """The order in which a trial is built. The axes of one stage go in the table's order."""

    CAST = auto()
    LAYERS = auto()
    ADAPTER = auto()
    LOSS = auto()
    FORWARD = auto()
    """The last stage that changes the model. The eager dry run follows it."""
    COMPILE = auto()
    UPDATE = auto()
    DISTRIBUTE = auto()
    OPTIMIZER = auto()


@dataclass(frozen=True)
class Axis:
    name: str
    entries: tuple[Technique, ...]
    """Its built-in techniques, the default first."""
    stage: Stage
    changes_arithmetic: bool = True
    """If false, its values give the same losses up to rounding, and so share one tuning."""
    changes_tensors: bool = True
    """If false, its values keep the same weights, gradients and optimizer state."""
    takes_target: bool = False
    """A value may name the user's own code."""
    can_be_off: bool = True
    """`off`, `false` and `null` mean its default."""
    when_on: str | None = None
    """What `true` means, as other trainers have a switch of this name."""

    @property
    def default(self) -> Technique:
        return self.entries[0]


_ROWS = (
    Axis("optimizer", optimizers.ENTRIES, Stage.OPTIMIZER, takes_target=True, can_be_off=False),
    Axis("precision", precision.ENTRIES, Stage.CAST, can_be_off=False),
    Axis(
        "compile",
        compilers.ENTRIES,
        Stage.COMPILE,
        changes_arithmetic=False,
        changes_tensors=False,
        takes_target=True,
        when_on="inductor",
    ),
    Axis("layers", layers.ENTRIES, Stage.LAYERS),
    Axis("adapter", adapter.ENTRIES, Stage.ADAPTER, when_on="lora"),
    Axis(
        "checkpointing",
        checkpointing.ENTRIES,
        Stage.FORWARD,
        changes_arithmetic=False,
        changes_tensors=False,
        when_on="recompute",
    ),
    Axis("update", update.ENTRIES, Stage.UPDATE, changes_arithmetic=False),
    Axis("parallel", parallel.ENTRIES, Stage.DISTRIBUTE),
    Axis(
        "cross_entropy",
        cross_entropy.ENTRIES,
        Stage.LOSS,
        changes_arithmetic=False,
        changes_tensors=False,
        can_be_off=False,
    ),
)

AXES = {axis.name: axis for axis in _ROWS}
"""The axes whose values are techniques, in the order of a cell's label."""

SETTING_AXES = ("batch_size", "accumulation", "clip", "schedule", "steps")
"""The keys of `train` that can be axes too. The training loop applies them."""


def build_order(first: Stage = Stage.CAST, last: Stage = Stage.OPTIMIZER) -> list[str]:
    """The axes of these stages, in the order in which they are applied."""
    ordered = sorted(AXES.values(), key=lambda axis: axis.stage)
    return [axis.name for axis in ordered if first <= axis.stage <= last]
