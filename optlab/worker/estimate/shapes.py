"""The worker's job for `optlab plan`: the tensors of one workload's cells, without any step."""

import copy
import dataclasses
import sys
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from optlab.catalog import OptimizerTechnique
from optlab.catalog.axes import Stage, build_order
from optlab.catalog.host import Host
from optlab.catalog.traits import Trait
from optlab.errors import InputError, InvalidError
from optlab.optim.factory import construct, group_model
from optlab.schema.shapes import Refusal, Shapes, Tensors, model_key
from optlab.schema.trial import Cell, Trial
from optlab.worker.estimate.fake import FakeTensors
from optlab.worker.estimate.stand_ins import without_kernels, without_weights
from optlab.worker.meters.storage import plain_tensors, total_bytes
from optlab.worker.process.child import Job
from optlab.worker.process.outcome import classify
from optlab.worker.process.recorder import TrialContext
from optlab.worker.train.build import apply, make_workload
from optlab.worker.train.footprint import count_parameters
from optlab.worker.train.run import Run
from optlab.worker.treatments.precision import Precision
from optlab.workloads.workload import Workload

_NEVER = 2**62
"""A size that no tensor reaches."""


def shapes(job: Job) -> dict[str, Any]:
    found = shapes_of([Cell.model_validate(cell) for cell in job.payload["cells"]])
    return {"shapes": found, "refused": [isinstance(each, Refusal) for each in found]}


def shapes_of(cells: list[Cell]) -> list[Shapes | str]:
    """For each cell of one workload its shapes, or why they cannot be had."""
    choice, fake = cells[0].workload, FakeTensors(on_cpu=True)
    sys.path[:0] = choice.search_path
    with fake.running(), without_kernels():
        try:
            with fake.loading_workload():
                workload = make_workload(without_weights(choice), seed=0)
            if any(map(nn.parameter.is_lazy, workload.model.parameters())):
                cause = "its lazy layers need a first batch. Use `optlab estimate`"
                return [f"building {choice.label} failed: {cause}"] * len(cells)
        except (Exception, SystemExit) as error:
            # A user's own code may object to the fake tensors, and run well on real ones.
            if isinstance(error, InputError) and not choice.target:
                return [Refusal(classify(error)[1])] * len(cells)
            return [f"building {choice.label} failed: {classify(error)[1]}"] * len(cells)
        models: dict[tuple[Any, ...], nn.Module] = {}
        found: list[Shapes | str] = []
        for cell in cells:
            try:
                if (key := model_key(cell)) not in models:
                    models[key] = _model(cell, workload)
                found.append(_describe(models[key], cell))
            except InvalidError as error:
                found.append(Refusal(classify(error)[1]))
            except Exception as error:
                found.append(str(error) if type(error) is ValueError else classify(error)[1])
    return found


def _model(cell: Cell, workload: Workload) -> nn.Module:
    """A copy of the model with the cell's dtype, layers and adapters."""
    context = TrialContext(Trial(cell=cell, seed=0), Host(device="cpu"), torch.device("cpu"))
    run = Run(context, dataclasses.replace(workload, model=copy.deepcopy(workload.model)))
    # Every precision casts as this one does. FP8 changes matmuls, and keeps the weights.
    Precision(run, cell.choices["precision"]).apply()
    apply(run, *build_order(Stage.LAYERS, Stage.ADAPTER))
    return run.model


def _describe(model: nn.Module, cell: Cell) -> Shapes:
    choice, trains = cell.choices["optimizer"], Trait.TRAINS in cell.measure.traits
    entry, options = choice.technique, {**choice.options, **choice.technique.fixed}
    assert isinstance(entry, OptimizerTechnique)
    if options.get("int8_weights"):  # its grouping quantizes the model in place
        model = copy.deepcopy(model)
    states = _traced_states(model, entry, options) if trains and not entry.state_bytes else {}
    groups = group_model(entry, model, options) if trains else []
    changes = [
        {key: value for key, value in group.items() if _is_change(value, options.get(key))}
        for group in groups
    ]
    places = {id(param): index for index, group in enumerate(groups) for param in group["params"]}
    for module in model.modules():
        if hasattr(type(module), "_request_full_state") and id(module.weight) in places:
            changes.append(changes[places[id(module.weight)]] | {"min_8bit_size": _NEVER})
            places[id(module.weight)] = len(changes) - 1
    alike = Counter(
        (
            tuple(param.shape) if id(param) in places else (count_parameters([param]),),
            param.element_size(),
            _bytes(param),
            places.get(id(param)),
            ".lora_B." in name or ".lora_embedding_A." in name,
            states.get(name),
        )
        for name, param in model.named_parameters()
    )
    tensors = [Tensors(*kind, number) for kind, number in alike.items()]
    return Shapes(tensors, changes, sum(map(_bytes, model.buffers())))


def _traced_states(
    model: nn.Module, entry: OptimizerTechnique, options: dict[str, Any]
) -> dict[str, tuple[int, int]]:
    """The state that a step leaves for each parameter, in its own dtype and as an fp32 copy."""

    def after_a_step(net: nn.Module) -> dict[str, int]:
        optimizer = construct(entry, group_model(entry, net, options), options)
        trained = {name: param for name, param in net.named_parameters() if param.requires_grad}
        for param in trained.values():
            param.grad = torch.empty_like(param)
        optimizer.step()
        kept = {name: optimizer.state[param] for name, param in trained.items()}
        return {
            name: total_bytes([x for key, x in state.items() if key != "step"], [trained[name]])
            for name, state in kept.items()
        }

    try:
        own, wide = after_a_step(copy.deepcopy(model)), after_a_step(copy.deepcopy(model).float())
    except Exception:  # Its weights and gradients are still known, and the plan says what is not.
        return {}
    return {name: (size, wide[name]) for name, size in own.items()}


def _is_change(value: Any, given: Any) -> bool:
    return isinstance(value, bool | int | float | str) and value != given


def _bytes(tensor: Tensor) -> int:
    return sum(part.numel() * part.element_size() for part in plain_tensors(tensor))
