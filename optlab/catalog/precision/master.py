"""Half-precision weights with fp32 updates."""

from optlab.catalog.option import Option, Options
from optlab.catalog.recipe import wrapped_precision
from optlab.catalog.technique import Technique
from optlab.catalog.traits import Trait

_FLATTEN = {"flatten": Option("bool", False, "one flat master copy per parameter group")}
_SCALER = {
    "init_scale": Option("float", 2.0**15, "the first loss scale", above=0),
    "scale_window": Option(
        "int", help="clean steps until it doubles; 2^14 / ranks / accumulation if unset", minimum=1
    ),
    "tolerance": Option("float", 0.0, "share of steps that must overflow to halve it", maximum=1),
    "threshold": Option("float", help="it never falls below this", above=0),
    "min_loss_scale": Option("float", 1e-4, "the trial has diverged when it falls to this"),
}
SCALER_OPTIONS = tuple(_SCALER)


def _flattens(options: Options) -> tuple[Trait, ...]:
    return (Trait.FLATTENS,) if options.get("flatten") else ()


def _scaler_fault(options: Options) -> str | None:
    if options["min_loss_scale"] > options["init_scale"]:
        return "min_loss_scale must not be above init_scale"
    return None


ENTRIES = (
    Technique(
        axis="precision",
        name="bf16-master",
        summary="bf16 weights and gradients, with fp32 master weights",
        target="optlab.worker.treatments.master_weights:MasterPrecision",
        options=_FLATTEN,
        fixed={"weights": "bfloat16"},
        traits=(Trait.HALF_WEIGHTS, Trait.FP32_COPIES),
        when=_flattens,
        aliases=("bfloat16-master",),
        recipe=wrapped_precision("MasterWeights"),
    ),
    Technique(
        axis="precision",
        name="fp16-master",
        summary="fp16 weights and gradients, with fp32 master weights and a dynamic loss scale",
        target="optlab.worker.treatments.master_weights:MasterPrecision",
        options=_SCALER | _FLATTEN,
        fixed={"weights": "float16"},
        traits=(Trait.HALF_WEIGHTS, Trait.FP32_COPIES, Trait.SCALES_LOSS),
        when=_flattens,
        validate=_scaler_fault,
        aliases=("float16-master",),
        recipe=wrapped_precision("MasterWeights"),
    ),
    Technique(
        axis="precision",
        name="fp16-lean",
        summary="fp16 weights with a dynamic loss scale, fp32 arithmetic and no master copy",
        target="optlab.worker.treatments.master_weights:LeanPrecision",
        options=_SCALER,
        fixed={"weights": "float16"},
        traits=(
            Trait.HALF_WEIGHTS,
            Trait.FP32_COPIES,
            Trait.SCALES_LOSS,
            Trait.ONE_TENSOR_AT_A_TIME,
        ),
        validate=_scaler_fault,
        aliases=("float16-lean", "memory-efficient-fp16"),
        recipe=wrapped_precision("MemoryEfficientFP16"),
    ),
)
