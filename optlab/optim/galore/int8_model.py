"""Converting a model's weights to int8, with a `state_dict` of plain tensors."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from optlab.nn.fp8 import is_te_module
from optlab.optim.galore.int8_tensor import Int8Weight
from optlab.optim.galore.options import check_options
from optlab.optim.galore.quantize import Quantized

FORMAT = 1


def quantize_weights(model: nn.Module, weights: Iterable[Tensor], group_size: int = 256) -> None:
    """Store these parameters of the model in int8, in place. They stay the same objects.

    In the model's `state_dict`, `weight` becomes `weight_codes`, `weight_scale`, `weight_zero` and
    `weight_format`. A checkpoint of float weights loads too, and is rounded.
    """
    check_options({"weight_group_size": group_size})
    chosen = {id(weight): weight for weight in weights if not isinstance(weight, Int8Weight)}
    names = {id(param): name for name, param in model.named_parameters()}
    for key, weight in chosen.items():
        if key not in names:
            raise ValueError("weights holds a tensor that is not a parameter of this model")
        if type(weight) is not nn.Parameter or not weight.is_floating_point():
            raise ValueError(
                f"int8_weights needs plain floating parameters, and {names[key]} is a "
                f"{type(weight).__name__} of {weight.dtype}; drop the sharding or layer swap"
            )
        if weight._use_count() > 1:  # type: ignore[attr-defined]
            raise ValueError(
                f"int8_weights cannot replace {names[key]} while DDP or an autograd graph holds "
                "it; quantize before you wrap or run the model"
            )
    for name, module in model.named_modules():
        # Its kernels read a weight's memory directly, and so would never decode it.
        owned = map(id, module.parameters(recurse=False))
        if is_te_module(module) and not chosen.keys().isdisjoint(owned):
            raise ValueError(
                f"int8_weights cannot hold {name}, a Transformer Engine layer; drop either"
            )
    for weight in chosen.values():
        _swap_in_place(weight, Int8Weight.from_float(weight, group_size))
    for module in model.modules():
        hooked = _save_parts in module._state_dict_hooks.values()
        if _int8_weights(module) and not hooked:
            module.register_state_dict_post_hook(_save_parts)
            module.register_load_state_dict_pre_hook(_load_parts)


def dequantize_weights(model: nn.Module) -> None:
    """Give the model new float parameters in place of its int8 ones, to export it."""
    plain = {
        id(param): nn.Parameter(param.decode().clone(), param.requires_grad)
        for param in model.parameters()
        if isinstance(param, Int8Weight)
    }
    for module in model.modules():
        for name, weight in _int8_weights(module).items():
            setattr(module, name, plain[id(weight)])


def _swap_in_place(param: Tensor, values: Tensor) -> None:
    new = nn.Parameter(values, param.requires_grad)
    vars(new).update(vars(param))
    torch.utils.swap_tensors(param, new)


def _int8_weights(module: nn.Module) -> dict[str, Int8Weight]:
    own: dict[str, Any] = module._parameters
    return {name: param for name, param in own.items() if isinstance(param, Int8Weight)}


def _save_parts(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    for name, weight in _int8_weights(module).items():
        key = prefix + name
        del state[key]
        state.update({f"{key}_{part}": value for part, value in weight.stored._asdict().items()})
        state[f"{key}_format"] = torch.tensor([FORMAT, weight.group_size, *weight.shape])


def _load_parts(module: nn.Module, state: dict[str, Any], prefix: str, *_rest: Any) -> None:
    for name, weight in module._parameters.items():
        key = prefix + name
        if weight is None or f"{key}_format" not in state:
            continue
        version, group_size, *shape = state.pop(f"{key}_format").tolist()
        if version > FORMAT:
            raise ValueError(
                f"{key} is saved in int8 format {version}, and this release reads up to {FORMAT}; "
                "upgrade optlab"
            )
        if lost := [part for part in Quantized._fields if f"{key}_{part}" not in state]:
            raise ValueError(f"the checkpoint has int8 weights but lacks {key}_{lost[0]}")
        stored = Quantized(*(state.pop(f"{key}_{part}") for part in Quantized._fields))
        layout = torch.empty(shape, dtype=weight.dtype, device="meta")
        state[key] = Int8Weight(stored, group_size, layout)
