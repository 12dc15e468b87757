"""The layers axis."""

from collections.abc import Iterator
from typing import Any

from optlab.catalog.host import package
from optlab.catalog.option import Option, Options
from optlab.catalog.recipe import int8, qat
from optlab.catalog.technique import Technique
from optlab.catalog.traits import Trait

_PATTERNS = {
    "include": Option("strings", help="only modules with these names or patterns"),
    "exclude": Option("strings", help="not modules with these names or patterns"),
}
SELECTION = _PATTERNS | {"head": Option("bool", False, "replace the output layer too")}
_BNB = (package("bitsandbytes"),)


def _linear(
    name: str, summary: str, cls: str, options: dict[str, Option], **more: Any
) -> Technique:
    return Technique(
        axis="layers",
        name=name,
        summary=summary,
        target=f"optlab.worker.treatments.layers:{cls}",
        options=options | SELECTION,
        traits=(Trait.REPLACES_LINEARS, *more.pop("traits", ())),
        **more,
    )


def _int8_traits(options: Options) -> Iterator[Trait]:
    if "trainable" in options:
        yield Trait.TRAINS_QUANTIZED if options["trainable"] else Trait.FREEZES_WEIGHTS


def _qat_fault(options: Options) -> str | None:
    return "activation_bits must be 0, or 2 to 16" if options.get("activation_bits") == 1 else None


ENTRIES: tuple[Technique, ...] = (
    Technique(axis="layers", name="plain", summary="The layers as they are"),
    _linear(
        "int8",
        "bitsandbytes' LLM.int8() linears; stored in 8 bits only when frozen",
        "Int8",
        {
            "trainable": Option("bool", help="if unset, frozen under an adapter and in inference"),
            "threshold": Option(
                "float", 0.0, "larger activations stay in floating point; 0 is off"
            ),
        },
        traits=(Trait.PACKS_WEIGHTS,),
        needs=_BNB,
        when=_int8_traits,
        recipe=int8,
    ),
    _linear(
        "nf4",
        "bitsandbytes' frozen 4-bit NormalFloat linears; with lora, QLoRA",
        "NF4",
        {
            "block_size": Option(
                "int", 64, "values per scale", choices=(64, 128, 256, 512, 1024, 2048, 4096)
            ),
            "double_quant": Option("bool", True, "store the scales in 8 bits"),
        },
        traits=(Trait.FREEZES_WEIGHTS, Trait.PACKS_WEIGHTS),
        needs=_BNB,
    ),
    Technique(
        axis="layers",
        name="bnb-embedding",
        summary="Embeddings that keep 32-bit state under a bitsandbytes optimizer",
        target="optlab.worker.treatments.layers:BnbEmbedding",
        options={"stable": Option("bool", False, "add a LayerNorm to each embedding")} | _PATTERNS,
        traits=(Trait.FULL_EMBEDDING_STATE,),
        needs=_BNB,
    ),
    _linear(
        "bitnet",
        "BitNet b1.58: ternary weights and 8-bit activations, simulated in floating point",
        "BitNet",
        {"norm": Option("bool", False, "an RMSNorm before each layer")},
        aliases=("bitlinear",),
    ),
    _linear(
        "qat-int8",
        "Quantization-aware training: symmetric fake quantization of weights and activations",
        "FakeQuantized",
        {
            "bits": Option("int", 8, minimum=2, maximum=16),
            "activation_bits": Option("int", help="as bits if unset; 0 is off", maximum=16),
            "group_size": Option("int", 64, "weights per scale; 0 is one scale per output"),
            "rounding": Option("str", "nearest", choices=("nearest", "stochastic")),
            "start_step": Option("int", 0, "steps taken before quantization starts"),
        },
        validate=_qat_fault,
        recipe=qat,
        aliases=("qat",),
    ),
)
