"""What a suite can measure."""

from optlab.catalog.technique import Technique
from optlab.catalog.traits import Trait

ENTRIES = (
    Technique(
        axis="measure",
        name="train",
        summary="Train, and record loss curves, throughput and memory",
        target="optlab.train.loop:measure_training",
        traits=(Trait.TRAINS,),
    ),
)
