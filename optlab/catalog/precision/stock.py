"""The precisions that torch has built in."""

from optlab.catalog.host import cuda
from optlab.catalog.option import Option
from optlab.catalog.recipe import tf32
from optlab.catalog.technique import Technique
from optlab.catalog.traits import Trait

ENTRIES = (
    Technique(
        axis="precision",
        name="fp32",
        summary="IEEE single precision, with TF32 off for matmuls and convolutions",
        target="optlab.worker.treatments.precision:Precision",
        aliases=("float32", "32", "32-true"),
    ),
    Technique(
        axis="precision",
        name="tf32",
        summary="fp32 weights, with TensorFloat-32 matmuls and convolutions",
        target="optlab.worker.treatments.precision:TensorFloat32",
        recipe=tf32,
        needs=(cuda((8, 0), "Elsewhere the setting changes nothing."),),
    ),
    Technique(
        axis="precision",
        name="bf16-mixed",
        summary="fp32 weights under bf16 autocast",
        target="optlab.worker.treatments.precision:Precision",
        fixed={"autocast": "bfloat16"},
        traits=(Trait.AUTOCASTS, Trait.PASSES_ONLY),
        aliases=("bfloat16-mixed",),
    ),
    Technique(
        axis="precision",
        name="fp16-mixed",
        summary="fp32 weights under fp16 autocast, with a dynamic loss scale",
        target="optlab.worker.treatments.precision:ScaledAutocast",
        options={
            "init_scale": Option("float", 2.0**16, "the first loss scale", above=0),
            "growth_interval": Option("int", 2000, "clean steps until it doubles", minimum=1),
        },
        fixed={"autocast": "float16"},
        traits=(Trait.AUTOCASTS, Trait.SCALES_LOSS),
        aliases=("float16-mixed", "16-mixed"),
    ),
    Technique(
        axis="precision",
        name="bf16-true",
        summary="bf16 weights and gradients, updated in place with no master copy",
        target="optlab.worker.treatments.precision:PureHalf",
        fixed={"weights": "bfloat16"},
        traits=(Trait.HALF_WEIGHTS,),
        aliases=("bfloat16-true",),
    ),
)
