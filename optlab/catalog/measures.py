"""What a suite can measure."""

from optlab.catalog.technique import Technique
from optlab.catalog.traits import Trait

ENTRIES = (
    Technique(
        axis="measure",
        name="train",
        summary="Train, and record loss curves, throughput and memory",
        target="optlab.worker.train.checkpoint:measure_training",
        traits=(Trait.TRAINS,),
    ),
    Technique(
        axis="measure",
        name="optimizer-step",
        summary="Time the optimizer's step alone, beside the memory bandwidth",
        target="optlab.worker.train.step_alone:measure_optimizer_step",
        traits=(Trait.TRAINS, Trait.STEP_ALONE),
        unused_axes={
            "compile": "times no forward or backward pass, which is all that gets compiled",
            "checkpointing": "neither times the passes nor counts their activations",
            "update": "times a step that follows the whole backward pass",
            "parallel": "times one process",
            "cross_entropy": "times no loss",
        },
    ),
    Technique(
        axis="measure",
        name="inference",
        summary="Time forward passes: latency, throughput, memory, build time and output error",
        target="optlab.worker.train.inference:measure_inference",
        unused_axes={
            "optimizer": "builds no optimizer",
            "update": "makes no update",
            "cross_entropy": "computes no loss",
            "parallel": "times one process",
        },
    ),
)
