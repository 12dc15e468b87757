"""A model's tensors without their values: what a worker hands the planner to predict memory."""

from typing import Any, NamedTuple

from optlab.catalog import OptimizerTechnique
from optlab.catalog.param_groups import PARAM_GROUPS
from optlab.catalog.traits import Trait
from optlab.schema.trial import Cell


class Tensors(NamedTuple):
    """Parameters that are alike in all that decides their memory."""

    shape: tuple[int, ...]
    element_size: int
    stored_bytes: int
    """Of one of them, with its scales if it is quantized."""
    group: int | None
    """Its index in `Shapes.groups`, or None if it does not train."""
    starts_at_zero: bool
    traced_state: tuple[int, int] | None
    """For an optimizer with no closed form: one's state bytes, in its own dtype and in fp32."""
    number: int


class Shapes(NamedTuple):
    tensors: list[Tensors]
    groups: list[dict[str, Any]]
    """What each parameter group changes of the optimizer's options."""
    buffer_bytes: int


class Refusal(str):
    """In place of a cell's shapes: the reason for which a run would refuse it while building it."""


def model_key(cell: Cell) -> tuple[Any, ...]:
    """Equal for cells whose models have the same tensors."""
    precision, adapter = cell.choices["precision"].technique.fixed, cell.choices["adapter"]
    frozen = precision.get("autocast") if Trait.CASTS_FROZEN in adapter.traits else None
    layers = cell.choices["layers"].id
    return cell.workload.id, cell.measure.id, precision.get("weights"), frozen, layers, adapter.id


def grouping_key(cell: Cell) -> str:
    """Equal for cells whose optimizers split a model into the same groups, and need no trace."""
    choice = cell.choices["optimizer"]
    entry = choice.technique
    assert isinstance(entry, OptimizerTechnique)
    plain = entry.grouping == OptimizerTechnique.grouping and PARAM_GROUPS not in choice.options
    if plain and entry.state_bytes:
        return entry.grouping  # it reads no option
    return choice.with_options(lr=None).id
