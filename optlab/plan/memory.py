"""Predicting a cell's weight, gradient and state bytes on one device, from shapes alone.

`optlab estimate` traces these too, in about a second a cell. Closed forms of the state let a plan
cover thousands of cells, and optimizers that are not installed.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from optlab.catalog import OptimizerTechnique, plugins
from optlab.catalog.parallel import DEFAULT_STAGE
from optlab.catalog.technique import TensorShape
from optlab.catalog.traits import Trait
from optlab.schema.shapes import Shapes, Tensors, grouping_key, model_key
from optlab.schema.trial import Cell

TakeShapes = Callable[[list[Cell]], list[Shapes | str]]
"""Takes cells of one workload, and gives each one's shapes or the reason that it has none."""

_STORING = ("precision", "update", "parallel")
"""The axes that decide how a model's tensors are kept, beside the optimizer."""


@dataclass(frozen=True)
class Prediction:
    """None stands for what cannot be known, and `memory_reason` then says why."""

    parameters: int | None = None
    trainable_parameters: int | None = None
    weight_bytes: int | None = None
    grad_bytes: int | None = None
    state_bytes: int | None = None
    memory_reason: str | None = None


def predict_all(cells: list[Cell], take_shapes: TakeShapes) -> list[Prediction]:
    """Shapes are taken once for each distinct model and grouping, however many cells there are."""
    groupings: dict[str, str] = {}
    keys = []
    wanted: dict[str, dict[Any, Cell]] = {}
    for cell in cells:
        if (optimizer := cell.choices["optimizer"].id) not in groupings:
            groupings[optimizer] = grouping_key(cell)
        keys.append((model_key(cell), groupings[optimizer]))
        wanted.setdefault(cell.workload.id, {}).setdefault(keys[-1], cell)
    shapes: dict[Any, Shapes | str] = {}
    for examples in wanted.values():
        shapes.update(zip(examples, take_shapes(list(examples.values())), strict=True))
    known: dict[tuple[Any, ...], Prediction] = {}
    predictions = []
    for cell, key in zip(cells, keys, strict=True):
        alike = (key, *(cell.choices[axis].id for axis in ("optimizer", *_STORING)))
        if alike not in known:
            known[alike] = predict(cell, shapes[key])
        predictions.append(known[alike])
    return predictions


def predict(cell: Cell, shapes: Shapes | str) -> Prediction:
    if isinstance(shapes, str):
        return Prediction(memory_reason=shapes)
    parameters = sum(_values(each) for each in shapes.tensors)
    if reason := _why_unknown(cell):
        return Prediction(parameters, memory_reason=reason)
    layout = _Layout(cell, shapes)
    if Trait.TRAINS not in cell.measure.traits:
        return Prediction(parameters, weight_bytes=layout.weight_bytes())
    trainable = sum(_values(each) for each in layout.trained)
    no_grad, no_state = layout.why_gradients_unknown(), layout.why_state_unknown()
    return Prediction(
        parameters,
        trainable,
        layout.weight_bytes(),
        None if no_grad else layout.grad_bytes(),
        None if no_state else layout.state_bytes(),
        "; ".join(filter(None, [no_grad, no_state])) or None,
    )


def _why_unknown(cell: Cell) -> str | None:
    for choice in (cell.choices[axis] for axis in _STORING):
        if any(choice.technique is entry for entry in plugins.installed()):
            return f"{choice.name} is a plug-in, and only a run shows how it stores tensors"
        if choice.axis == "parallel" and choice.options.get("offload", "none") != "none":
            return f"{choice.name} offloads, and only a run shows what stays on the device"
    return None


def _values(tensors: Tensors) -> int:
    return math.prod(tensors.shape) * tensors.number


class _Layout:
    """What the rank that holds most keeps of each tensor."""

    def __init__(self, cell: Cell, shapes: Shapes) -> None:
        self.shapes, self.optimizer = shapes, cell.choices["optimizer"]
        self.traits = frozenset().union(*(choice.traits for choice in cell.choices.values()))
        self.trained = [each for each in shapes.tensors if each.group is not None]
        parallel = cell.choices["parallel"].options
        self.configured = "ds_config" in parallel
        self.ranks = parallel["ranks"] if Trait.SHARDS_STATE in self.traits else 1
        self.stage = parallel.get("stage", DEFAULT_STAGE) if Trait.PARTITIONS in self.traits else 0

    def weight_bytes(self) -> int:
        total = self.shapes.buffer_bytes
        for each in self.shapes.tensors:
            held, whole = math.prod(self._held(each)), math.prod(each.shape)
            total += each.number * (each.stored_bytes * held // max(whole, 1))
        return total

    def grad_bytes(self) -> int:
        sizes = [math.prod(self._held(each)) * each.element_size for each in self.trained]
        if Trait.RELEASES_GRADIENTS in self.traits:
            return max(sizes, default=0)
        return sum(size * each.number for size, each in zip(sizes, self.trained, strict=True))

    def why_gradients_unknown(self) -> str | None:
        if self.stage or self.configured:
            return "DeepSpeed's buckets and settings decide how many gradient bytes it holds"
        return None

    def why_state_unknown(self) -> str | None:
        entry = self.optimizer.technique
        assert isinstance(entry, OptimizerTechnique)
        split = self.ranks > 1 or self.stage or Trait.FLATTENS in self.traits
        if not entry.state_bytes and (split or not all(x.traced_state for x in self.trained)):
            return f"the state of {self.optimizer.name} needs a trace of the cell: optlab estimate"
        if self.ranks > 1 and Trait.NEEDS_MATRICES in self.traits:
            return f"only a run shows how the state of {self.optimizer.name} is sharded"
        return None

    def state_bytes(self) -> int:
        entry = self.optimizer.technique
        assert isinstance(entry, OptimizerTechnique)
        options = {**self.optimizer.options, **entry.fixed}
        total = 0
        for each, has_master in self._stepped():
            assert each.group is not None
            group = options | self.shapes.groups[each.group]
            tensor = TensorShape(each.shape, each.element_size, group, each.starts_at_zero)
            if entry.state_bytes:
                size = entry.state_bytes(tensor)
            else:
                assert each.traced_state
                size = each.traced_state[each.element_size == 4]
            total += each.number * (size + 4 * tensor.numel * has_master)
        return total

    def _held(self, tensors: Tensors) -> tuple[int, ...]:
        shape = tensors.shape
        if Trait.SHARDS_WEIGHTS not in self.traits or not shape:
            return shape
        if self.stage == 3:
            return (math.ceil(math.prod(shape) / self.ranks),)
        return (math.ceil(shape[0] / self.ranks), *shape[1:])

    def _stepped(self) -> Iterator[tuple[Tensors, bool]]:
        """The tensors that the optimizer is handed, and whether each is a lasting fp32 copy."""
        flat: Counter[int | None] = Counter()
        for each in self.trained:
            widened = each.element_size < 4 and Trait.FP32_COPIES in self.traits
            if self.stage or (widened and Trait.FLATTENS in self.traits):
                flat[each.group] += _values(each)
                continue
            size = 4 if widened else each.element_size
            lasts = widened and Trait.ONE_TENSOR_AT_A_TIME not in self.traits
            yield each._replace(shape=self._held(each), element_size=size), lasts
        # ZeRO copies its partition even in fp32, except at stage 3, where that is the weights.
        copied = self.stage != 3 or Trait.HALF_WEIGHTS in self.traits
        for group, values in flat.items():
            share = math.ceil(values / self.ranks)
            yield Tensors((share,), 4, 4 * share, group, False, None, 1), copied
