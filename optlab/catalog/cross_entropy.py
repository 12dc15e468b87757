"""The cross_entropy axis."""

from typing import Any

from optlab.catalog.option import Option
from optlab.catalog.recipe import MODEL, Code, Recipe, call
from optlab.catalog.technique import Technique
from optlab.catalog.traits import Trait


def _recipe(recipe: Recipe, options: dict[str, Any]) -> None:
    chunked = call("optlab.nn.chunk_loss", MODEL, Code("loss_fn"), options=options)
    recipe.setup.append(f"loss_fn = {chunked}")


ENTRIES: tuple[Technique, ...] = (
    Technique(axis="cross_entropy", name="full", summary="The workload's loss as it is written"),
    Technique(
        axis="cross_entropy",
        name="chunked",
        summary="A language model's output layer and loss for a part of the tokens at a time",
        target="optlab.worker.treatments.cross_entropy:Chunked",
        options={
            "chunk_size": Option("int", help="tokens; an eighth or fewer if unset", minimum=1),
        },
        traits=(Trait.READS_HEAD_WEIGHT,),
        recipe=_recipe,
    ),
)
