"""Building a cell's model on the meta device, where tensors have shapes and take no memory."""

import copy
import dataclasses
import math
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from optlab.catalog.traits import Trait
from optlab.errors import InputError, InvalidError
from optlab.nn import surgery
from optlab.nn.patterns import checked_patterns
from optlab.nn.replace import linear_veto
from optlab.schema.trial import Choice
from optlab.targets import load_target
from optlab.worker.process.recorder import TrialContext
from optlab.worker.train.build import make_workload
from optlab.worker.train.run import Run
from optlab.worker.treatments.base import Treatment
from optlab.worker.treatments.precision import Precision
from optlab.worker.treatments.swaps import selection, swapped
from optlab.workloads.workload import Workload

META = torch.device("meta")
_SCALES_PER_BLOCK = 256
"""How many of nf4's scales share a scale of their own, under double quantization."""


def empty_workload(choice: Choice) -> Workload:
    try:
        with META, _Uninitialized():
            workload = make_workload(choice, seed=0)
    except InputError:
        raise
    except Exception:
        # Its data, or a table that it computes, needs values. So only its parameters go without.
        with register_module_parameter_registration_hook(_emptied):
            workload = make_workload(choice, seed=0)
    if any(isinstance(each, nn.UninitializedParameter) for each in workload.model.parameters()):
        raise InvalidError("it has lazy layers, which get their shapes from a first batch")
    # Weights that it loaded from a file. Module.to would end their ties.
    values = [*workload.model.parameters(), *workload.model.buffers()]
    empties = {id(each): _like(each) for each in values if not each.is_meta}
    if not empties:
        return workload
    return dataclasses.replace(workload, model=copy.deepcopy(workload.model, empties))


def empty_run(context: TrialContext, workload: Workload) -> Run:
    """A copy of the model with the cell's dtype, layers and adapters."""
    run = Run(context, dataclasses.replace(workload, model=copy.deepcopy(workload.model)))
    precision, layers, adapter = (run.cell.choices[x] for x in ("precision", "layers", "adapter"))
    # Every precision casts as this one does. FP8 changes matmuls, and keeps the weights.
    Precision(run, precision).apply()
    for choice in (layers, adapter):
        kind = _STAND_INS.get(choice.name) or load_target(choice.technique.target)
        run.treatments[choice.axis] = kind(run, choice)
        run.treatments[choice.axis].apply()
    return run


class _Uninitialized(TorchFunctionMode):
    """Skips `nn.init` on meta tensors, where it sets nothing and spends a second on imports."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensor = kwargs.get("tensor")
        if getattr(func, "__module__", None) == nn.init.__name__ and getattr(tensor, "is_meta", 0):
            return tensor
        return func(*args, **kwargs)


def _like(tensor: torch.Tensor) -> torch.Tensor:
    empty = torch.empty_like(tensor, device=META)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _emptied(module: nn.Module, name: str, param: nn.Parameter) -> Any:
    return _like(param) if type(param) is nn.Parameter and not param.is_meta else param


class _Packed(Treatment):
    """bitsandbytes needs values to quantize. This marks each layer with the bytes it would take."""

    def stored_bytes(self, inputs: int, outputs: int) -> int:
        raise NotImplementedError

    def freezes(self) -> bool:
        return True

    def apply(self) -> None:
        if not self.freezes():
            return
        model, chosen = self.run.model, selection(self)
        saved = self.run.cell.choices["adapter"].options.get("modules_to_save")
        chosen["exclude"] += checked_patterns(model, "modules_to_save", saved)
        converter = surgery.Converter(self._marked, repacks=lambda layer: True)
        arguments = (model, self.choice.name, surgery.is_linear, converter)
        veto = partial(linear_veto, model, self.choice.name)
        swapped(self, lambda: surgery.swap(*arguments, **chosen, veto=veto))

    def _marked(self, layer: Any) -> nn.Module:
        layer.weight.requires_grad_(False)
        layer.packed_bytes = self.stored_bytes(*surgery.features(layer))
        layer.weight_scales = None  # by which adapters and casts know a quantized layer
        return layer


class _Int8(_Packed):
    def freezes(self) -> bool:
        trains = self.run.trains and not self.run.has(Trait.ADAPTER)
        return not self.options.get("trainable", trains)

    def stored_bytes(self, inputs: int, outputs: int) -> int:
        return inputs * outputs + 4 * outputs


class _NF4(_Packed):
    def stored_bytes(self, inputs: int, outputs: int) -> int:
        blocks = math.ceil(inputs * outputs / self.options["block_size"])
        codes = math.ceil(inputs * outputs / 2) + 4 * 16  # and the table of their values
        if not self.options["double_quant"]:
            return codes + 4 * blocks
        # A byte for each scale, with scales, a table and an offset of their own.
        return codes + blocks + 4 * (math.ceil(blocks / _SCALES_PER_BLOCK) + 256 + 1)


_STAND_INS: dict[str, type[Treatment]] = {"int8": _Int8, "nf4": _NF4}
