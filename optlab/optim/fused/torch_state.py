"""Converting state dicts between torch's AdamW or SGD and the compact optimizers."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from optlab.optim.dtensors import gathered, is_sharded, local
from optlab.optim.fused import reference, rounding, rules
from optlab.optim.fused.format import BLOCK
from optlab.optim.fused.options import check_options
from optlab.optim.groups import ParamGroup

#: For each compact optimizer: torch's, and the group keys that identify its state dicts.
_COUNTERPARTS = {
    "CompactAdamW": (torch.optim.AdamW, ("lr", "betas", "eps", "weight_decay", "amsgrad")),
    "CompactSGD": (torch.optim.SGD, ("lr", "momentum", "dampening", "weight_decay", "nesterov")),
}
_OWN_OPTIONS = ("format", "state_bits", "rounding", "seed", "param_offset")


def _counterpart(group: ParamGroup) -> tuple[Any, tuple[str, ...]]:
    name = group["format"].partition("/")[0]
    if name not in _COUNTERPARTS:
        raise ValueError(
            f"{name} has no counterpart in torch.optim: only {' and '.join(_COUNTERPARTS)} "
            "convert their state. Use state_dict and load_state_dict"
        )
    return _COUNTERPARTS[name]


def group_for_torch(saved: ParamGroup) -> ParamGroup:
    """A group of our state dict, with the options that torch's optimizer expects."""
    defaults = _counterpart(saved)[0]([{"params": []}]).defaults
    return defaults | {k: copy.deepcopy(v) for k, v in saved.items() if k not in _OWN_OPTIONS}


def groups_from_torch(state_dict: Any, groups: list[ParamGroup]) -> list[ParamGroup]:
    """torch's saved groups, checked, with the options of `groups` that torch does not have."""
    theirs, required = _counterpart(groups[0])
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
        raise ValueError(f"expected the state_dict() of torch.optim.{theirs.__name__}")
    saved_groups = state_dict["param_groups"]
    sizes = [[len(group["params"]) for group in each] for each in (saved_groups, groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"the saved groups have {sizes[0]} parameters, and this optimizer's have {sizes[1]}"
        )
    converted = []
    for saved, group in zip(saved_groups, groups, strict=True):
        if "format" in saved:
            raise ValueError(f"state_dict was saved by {saved['format']}: use load_state_dict")
        if missing := [key for key in required if key not in saved]:
            raise ValueError(
                f"state_dict was not saved by torch.optim.{theirs.__name__}: "
                f"its groups have no {', '.join(missing)}"
            )
        if saved["weight_decay"] and not saved.get("decoupled_weight_decay", True):
            raise ValueError(
                "decoupled_weight_decay must be True, or weight_decay zero: "
                "CompactAdamW does not have Adam's L2 penalty"
            )
        own = {key: group[key] for key in _OWN_OPTIONS if key in group}
        converted.append({"maximize": False, **saved, **own})
        check_options(converted[-1])
    return converted


def saved_moments(
    state: Mapping[str, Any], param: Tensor, rule: rules.Rule
) -> tuple[int, list[Tensor]]:
    """The step count in a parameter's torch state, and this rank's part of each moment."""
    names = ("exp_avg", "exp_avg_sq") if rule is rules.ADAMW else ("momentum_buffer",)
    expected = {*names, "step"} if rule is rules.ADAMW else set(names)
    if set(state) != expected:
        raise ValueError(f"a parameter's state must hold {sorted(expected)}; got {sorted(state)}")
    for name in names:
        found = tuple(state[name].shape) if isinstance(state[name], Tensor) else type(state[name])
        if found != tuple(param.shape):
            raise ValueError(
                f"state {name!r} of a parameter of shape {tuple(param.shape)} is {found}: "
                "it was made for another model"
            )
    # SGD counts no steps. All that matters is that the next is not its first.
    step = float(state.get("step", 1))
    if not (step >= 0 and step.is_integer()):
        raise ValueError(f"state 'step' must be a whole number, zero or more; got {step}")
    return int(step), [_local_part(state[name].detach(), param) for name in names]


def _local_part(value: Any, param: Any) -> Tensor:
    if not is_sharded(param):
        return gathered(value)
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = param.device_mesh, param.placements
    if not (is_sharded(value) and (value.device_mesh, value.placements) == (mesh, placements)):
        value = distribute_tensor(gathered(value), mesh, placements, src_data_rank=None)
    return local(value)


def write_codes(
    state: dict[str, Tensor], rule: rules.Rule, group: ParamGroup, key: int, moments: list[Tensor]
) -> None:
    """Encode torch's moments into a parameter's new state, which already has its step count."""
    shard = {name: local(value) for name, value in state.items()}
    step, bits, device = int(state["step"]), group["state_bits"], shard[rule.slots[0]].device
    flat = [moment.reshape(-1) for moment in moments]
    for start in range(0, len(flat[0]), reference.PIECE):
        end = min(start + reference.PIECE, len(flat[0]))
        values = [reference.as_blocks(x[start:end].to(device).float()) for x in flat]
        if rule is rules.ADAMW:
            beta1, beta2 = map(float, group["betas"])
            rms, limit = rounding.root(values[1]), rules.quotient_limit(beta1, beta2)
            eps = rules.eps_at(rms.new_tensor(group["eps"]), beta2, step)
            values = [(values[0] / (rms + eps)).clamp(-limit, limit), rms]
        blocks = torch.arange(start // BLOCK, -(-end // BLOCK), device=device)
        stored = reference.cut(rule, shard, bits, start, end)
        reference.encode(rule, stored, values, bits, rounding.block_draws(key, step, blocks), None)


def like_param(values: Tensor, param: Tensor) -> Tensor:
    """Local fp32 values with the parameter's sharding and strides, which fused steps rely on."""
    result = torch.empty_like(param, dtype=torch.float32)
    local(result).copy_(values)
    return result
