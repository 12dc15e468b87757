"""The adapter axis."""

from collections.abc import Iterator

from optlab.catalog.host import package
from optlab.catalog.option import Option, Options
from optlab.catalog.recipe import lora
from optlab.catalog.technique import Technique
from optlab.catalog.traits import Trait


def _lora_traits(options: Options) -> Iterator[Trait]:
    if not options.get("modules_to_save"):
        yield Trait.FREEZES_EMBEDDINGS
    if options["cast_frozen"]:
        yield Trait.CASTS_FROZEN


ENTRIES: tuple[Technique, ...] = (
    Technique(axis="adapter", name="none", summary="Train every weight"),
    Technique(
        axis="adapter",
        name="lora",
        summary="Low-rank adapters on a frozen model, through peft; on int8 or nf4 layers, QLoRA",
        target="optlab.worker.treatments.lora:LoRA",
        options={
            "rank": Option("int", 8, minimum=1),
            "alpha": Option(
                "float", help="scales by alpha / rank; twice the rank if unset", above=0
            ),
            "dropout": Option("float", 0.0, "on the adapters' input", below=1),
            "targets": Option("strings", help="names or patterns; if unset, linears but the head"),
            "modules_to_save": Option("strings", help="modules that train in full"),
            "cast_frozen": Option("bool", False, "store frozen weights in the autocast type"),
        },
        traits=(Trait.ADAPTER,),
        needs=(package("peft", 'pip install "torch-optlab[hf]"'),),
        when=_lora_traits,
        recipe=lora,
    ),
)
