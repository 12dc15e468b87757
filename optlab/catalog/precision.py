"""The precision axis: torch's own precisions, master weights, and 8-bit matmuls."""

from collections.abc import Iterator

from optlab.catalog import nvidia
from optlab.catalog.host import Host, Need, cuda, package
from optlab.catalog.layers import SELECTION
from optlab.catalog.option import Option, Options
from optlab.catalog.recipe import int8_matmuls, tf32, wrapped_precision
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
_FP8_DEVICE = cuda((8, 9))
_DELAYED = {
    "amax_history_len": Option("int", help="delayed: steps of history; 1024 if unset", minimum=1),
    "amax_compute_algo": Option("str", help="delayed", choices=("max", "most_recent")),
    "margin": Option("int", help="delayed: headroom of the scale, in powers of two"),
}


_TORCH = (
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


def _flattens(options: Options) -> tuple[Trait, ...]:
    return (Trait.FLATTENS,) if options.get("flatten") else ()


def _scaler_fault(options: Options) -> str | None:
    if options["min_loss_scale"] > options["init_scale"]:
        return "min_loss_scale must not be above init_scale"
    return None


_MASTER_WEIGHTS = (
    Technique(
        axis="precision",
        name="bf16-master",
        summary="bf16 weights and gradients, with fp32 master weights",
        target="optlab.worker.treatments.wrappers:MasterPrecision",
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
        target="optlab.worker.treatments.wrappers:MasterPrecision",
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
        target="optlab.worker.treatments.wrappers:LeanPrecision",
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


def _torchao(capability: tuple[int, int]) -> tuple[Need, ...]:
    """The library, and a CPU to emulate on or a GPU of this compute capability."""
    gpu = cuda(capability)
    device = Need(lambda host: None if host.device == "cpu" else gpu.unmet_reason(host))
    return package("torchao", 'pip install "torch-optlab[ao]"'), device


def _block_unmet(host: Host) -> str | None:
    if host.cuda and tuple(map(int, host.cuda.split(".")[:2])) < (12, 9):
        return f"needs CUDA 12.9 for block scaling, and has {host.cuda}. Set recipe to current."
    return None


def _mxfp8_unmet(host: Host) -> str | None:
    if (host.capability or (0, 0)) >= (12, 0):
        return f"has no mxfp8 on {host.device_name}. Set recipe to current."
    return None


def _te_implied(options: Options) -> Iterator[Trait | Need]:
    if options["recipe"] == "block":
        yield from (cuda((9, 0)), Need(_block_unmet))
    elif options["recipe"] == "mxfp8":
        yield from (cuda((10, 0)), Need(_mxfp8_unmet))
    else:
        yield _FP8_DEVICE
    if options["recipe"] == "delayed":
        yield Trait.DELAYED_SCALING


def _te_fault(options: Options) -> str | None:
    given = [name for name in _DELAYED if name in options]
    if given and options["recipe"] != "delayed":
        return f"{given[0]} only applies to recipe: delayed"
    return None


_EIGHT_BITS = (
    Technique(
        axis="precision",
        name="fp8-te",
        summary="Transformer Engine's FP8 linears, with fp32 weights under bf16 autocast",
        target="optlab.worker.treatments.fp8:FP8",
        options={
            "recipe": Option("str", "current", choices=("current", "delayed", "block", "mxfp8")),
            "fp8_format": Option(
                "str", help="the recipe's own if unset", choices=("hybrid", "e4m3")
            ),
            **_DELAYED,
            **SELECTION,
        },
        fixed={"backend": "te", "autocast": "bfloat16"},
        traits=(Trait.AUTOCASTS, Trait.FP8_LINEARS, Trait.READS_RAW_WEIGHTS),
        needs=(nvidia.installed("transformer-engine"),),
        when=_te_implied,
        validate=_te_fault,
    ),
    Technique(
        axis="precision",
        name="fp8-ao",
        summary="torchao's float8 linears, fp32 weights and bf16 autocast; emulated on a CPU",
        target="optlab.worker.treatments.fp8:FP8",
        options={
            "recipe": Option(
                "str", "tensorwise", choices=("tensorwise", "rowwise", "rowwise_with_gw_hp")
            ),
            **SELECTION,
        },
        fixed={"backend": "ao", "autocast": "bfloat16"},
        traits=(Trait.AUTOCASTS, Trait.FP8_LINEARS),
        needs=_torchao((8, 9)),
    ),
    Technique(
        axis="precision",
        name="mxfp8-ao",
        summary="torchao's MXFP8 linears, with a scale for 32 values; emulated before Blackwell",
        target="optlab.worker.treatments.fp8:FP8",
        options={
            "wgrad_with_hp": Option("bool", False, "compute weight gradients in bf16"),
            **SELECTION,
        },
        fixed={"backend": "ao", "recipe": "mxfp8", "autocast": "bfloat16"},
        traits=(Trait.AUTOCASTS, Trait.FP8_LINEARS),
        needs=_torchao((8, 0)),
    ),
    Technique(
        axis="precision",
        name="int8-ao",
        summary="torchao's int8 matmuls, fp32 weights and bf16 autocast; emulated on a CPU",
        target="optlab.worker.treatments.fp8:Int8Matmuls",
        options={
            "grad_input": Option("bool", True, "compute input gradients in int8 too"),
            "grad_weight": Option("bool", True, "compute weight gradients in int8 too"),
            **SELECTION,
        },
        fixed={"autocast": "bfloat16"},
        traits=(Trait.AUTOCASTS, Trait.FP8_LINEARS),
        needs=_torchao((8, 0)),
        recipe=int8_matmuls,
    ),
)


ENTRIES = (*_TORCH, *_MASTER_WEIGHTS, *_EIGHT_BITS)

AMBIGUOUS = {
    "bf16": "bf16",
    "bfloat16": "bf16",
    "fp16": "fp16",
    "float16": "fp16",
    "half": "fp16",
    "16": "fp16",
    "fp8": "fp8",
    "float8": "fp8",
}
"""Ambiguous dtype names, each with the prefix of the precisions that it could mean."""
