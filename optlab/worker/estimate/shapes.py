"""The worker's job for `optlab plan`: the shapes of one workload's cells."""

import copy
import sys
from collections import Counter
from typing import Any

from torch import Tensor, nn

from optlab.catalog import OptimizerTechnique
from optlab.catalog.host import Host
from optlab.catalog.traits import Trait
from optlab.optim.factory import group_model
from optlab.schema.shapes import Shapes, Tensors, model_key
from optlab.schema.trial import Cell, Trial
from optlab.worker.estimate.empty import META, empty_run, empty_workload
from optlab.worker.meters.storage import plain_tensors
from optlab.worker.process.child import Job
from optlab.worker.process.outcome import classify
from optlab.worker.process.recorder import TrialContext
from optlab.worker.train.run import Run

_NEVER = 2**62
"""A size that no tensor reaches."""


def shapes(job: Job) -> dict[str, Any]:
    return {"shapes": shapes_of([Cell.model_validate(cell) for cell in job.payload["cells"]])}


def shapes_of(cells: list[Cell]) -> list[Shapes | str]:
    """For each cell of one workload its shapes, or why they cannot be had."""
    sys.path[:0] = cells[0].workload.search_path
    try:
        workload = empty_workload(cells[0].workload)
    except (Exception, SystemExit) as error:
        cause = f"{cells[0].workload.label} cannot be built without weights: {classify(error)[1]}"
        return [cause] * len(cells)
    runs: dict[tuple[Any, ...], Run] = {}
    found: list[Shapes | str] = []
    for cell in cells:
        try:
            if (key := model_key(cell)) not in runs:
                context = TrialContext(Trial(cell=cell, seed=0), Host(device="meta"), META)
                runs[key] = empty_run(context, workload)
            found.append(_describe(runs[key].model, cell))
        except Exception as error:
            found.append(str(error) if type(error) is ValueError else classify(error)[1])
    return found


def _describe(model: nn.Module, cell: Cell) -> Shapes:
    choice = cell.choices["optimizer"]
    entry, options = choice.technique, {**choice.options, **choice.technique.fixed}
    assert isinstance(entry, OptimizerTechnique)
    if options.get("int8_weights"):  # its grouping quantizes the model in place
        model = copy.deepcopy(model)
    groups = group_model(entry, model, options) if Trait.TRAINS in cell.measure.traits else []
    changes = [
        {key: value for key, value in group.items() if _is_change(value, options.get(key))}
        for group in groups
    ]
    places = {id(param): index for index, group in enumerate(groups) for param in group["params"]}
    packed = {}
    for module in model.modules():
        if "packed_bytes" in vars(module):
            packed[id(module.weight)] = vars(module)["packed_bytes"]
        elif hasattr(type(module), "_request_full_state") and id(module.weight) in places:
            changes.append(changes[places[id(module.weight)]] | {"min_8bit_size": _NEVER})
            places[id(module.weight)] = len(changes) - 1
    alike = Counter(
        (
            tuple(param.shape),
            param.element_size(),
            packed.get(id(param)) or _bytes(param),
            places.get(id(param)),
            ".lora_B." in name or ".lora_embedding_A." in name,
        )
        for name, param in model.named_parameters()
    )
    tensors = [Tensors(*kind, number) for kind, number in alike.items()]
    return Shapes(tensors, changes, sum(map(_bytes, model.buffers())))


def _is_change(value: Any, given: Any) -> bool:
    return isinstance(value, bool | int | float | str) and value != given


def _bytes(tensor: Tensor) -> int:
    return sum(part.numel() * part.element_size() for part in plain_tensors(tensor))
