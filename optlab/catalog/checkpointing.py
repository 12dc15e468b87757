"""The checkpointing axis."""

from optlab.catalog.host import cuda
from optlab.catalog.option import Option
from optlab.catalog.technique import Technique
from optlab.catalog.traits import Trait

_OPTIONS = {
    "every": Option("int", 1, "checkpoint one block in this many", minimum=1),
    "blocks": Option("strings", help="module names or patterns; the repeated blocks if unset"),
}

ENTRIES: tuple[Technique, ...] = (
    Technique(axis="checkpointing", name="none", summary="Keep every activation"),
    Technique(
        axis="checkpointing",
        name="recompute",
        summary="Keep each block's inputs only, and run it again in the backward pass",
        target="optlab.worker.treatments.checkpointing:Recompute",
        options=_OPTIONS,
        traits=(Trait.RECOMPUTES,),
    ),
    Technique(
        axis="checkpointing",
        name="offload",
        summary="The same, with those inputs in pinned host memory",
        target="optlab.worker.treatments.checkpointing:Offload",
        options=_OPTIONS,
        fixed={"offload": True},
        traits=(Trait.RECOMPUTES,),
        needs=(cuda(otherwise="On a CPU nothing moves, and recompute would run in its place."),),
    ),
)
