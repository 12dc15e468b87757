"""FP8 matmuls."""

from collections.abc import Iterator

from optlab.catalog.host import Host, Need, cuda, package
from optlab.catalog.layers import SELECTION
from optlab.catalog.option import Option, Options
from optlab.catalog.technique import Technique
from optlab.catalog.traits import Trait

_FP8_DEVICE = cuda((8, 9))
_DELAYED = {
    "amax_history_len": Option("int", help="delayed: steps of history; 1024 if unset", minimum=1),
    "amax_compute_algo": Option("str", help="delayed", choices=("max", "most_recent")),
    "margin": Option("int", help="delayed: headroom of the scale, in powers of two"),
}


def _ao_device_unmet(host: Host) -> str | None:
    return None if host.device == "cpu" else _FP8_DEVICE.unmet_reason(host)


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


ENTRIES: tuple[Technique, ...] = (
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
        needs=(
            package(
                "transformer-engine",
                'pip install --no-build-isolation "transformer_engine[pytorch]"',
            ),
        ),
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
        needs=(package("torchao", 'pip install "torch-optlab[ao]"'), Need(_ao_device_unmet)),
    ),
)
