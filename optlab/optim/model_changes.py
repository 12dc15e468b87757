"""Refusing a step, before any weight changes, if the model no longer fits the optimizer."""

import weakref
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optlab.optim.dtensors import local
from optlab.optim.fused.storage import check_allocated

Signature = tuple[torch.Size, torch.device, torch.dtype]

# For each optimizer, the id of its state and its parameters' signatures at the last step.
_SEEN: weakref.WeakKeyDictionary[Optimizer, tuple[int, dict[int, Signature]]]
_SEEN = weakref.WeakKeyDictionary()


def check_model(
    optimizer: Optimizer,
    name: str,
    *,
    follows_casts: bool = True,
    stands_for: Tensor | None = None,
) -> None:
    """Raise if storage was freed, or a parameter changed and its state did not change with it.

    Args:
        optimizer: One that is about to step.
        name: The class that the user called.
        follows_casts: The optimizer works with state of another dtype than its parameter's.
        stands_for: The model's parameter, if the optimizer holds only a placeholder for it.
    """
    state_id, seen = _SEEN.get(optimizer, (0, {}))
    if state_id != id(optimizer.state):  # Loading replaces it.
        _SEEN[optimizer] = id(optimizer.state), (seen := {})
    for group in optimizer.param_groups:
        for param in group["params"]:
            state = optimizer.state.get(param)
            values = state.values() if isinstance(state, Mapping) else ()
            tensors = [value for value in values if isinstance(value, Tensor) and value.ndim]
            weight = param if stands_for is None else stands_for
            listed = [x for v in values if isinstance(v, list) for x in v if isinstance(x, Tensor)]
            check_storage(name, [weight, weight.grad, *tensors, *listed])
            now = weight.shape, weight.device, param.dtype
            before = seen.get(id(param), now)
            if before != now and (change := _left_behind(tensors, before, now, follows_casts)):
                raise RuntimeError(
                    f"a parameter was {change} after {name} had made its state. Change the model "
                    "first, or build a new optimizer."
                )
            seen[id(param)] = now


def check_storage(name: str, tensors: Iterable[Tensor | None]) -> None:
    """torch's own kernels crash the process on some tensors whose storage was freed."""
    plain = [local(each) for each in tensors if each is not None]
    try:
        check_allocated(
            (each for each in plain if type(each) in (Tensor, nn.Parameter)), "a tensor"
        )
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _left_behind(
    state: list[Tensor], before: Signature, now: Signature, follows_casts: bool
) -> str | None:
    shape, device, dtype = now
    if state and shape != before[0] and all(each.shape != shape for each in state):
        return f"resized from {tuple(before[0])} to {tuple(shape)}"
    if state and device != before[1] and all(each.device != device for each in state):
        return f"moved from {before[1]} to {device}"
    if not follows_casts and dtype != before[2] and any(each.dtype != dtype for each in state):
        return f"cast from {before[2]} to {dtype}"
    return None
