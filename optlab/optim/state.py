"""What our optimizers share: loading state without changing its dtypes, and running closures."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def load_state_exactly(
    optimizer: Optimizer,
    state_dict: dict[str, Any],
    check: Callable[[dict[str, Any]], None] | None = None,
) -> None:
    """Load a torch-style `state_dict`, keeping every dtype and bit.

    torch's loader casts state to the parameter's dtype, which corrupts packed codes and flushes
    small fp32 moments to zero. So it gets the groups alone, and the state is placed here. Tensors
    are copied: the optimizer never shares memory with the dictionary that it loaded.

    Both happen in hooks, inside the user's own, which therefore see the whole state. `check` may
    refuse what the user's pre-hooks have left, before anything changes.
    """
    held: dict[str, Any] = {}

    def strip_state(_: Optimizer, adapted: dict[str, Any]) -> dict[str, Any]:
        if check is not None:
            check(adapted)
        held.update(adapted)
        return {**adapted, "state": {}}

    with (
        optimizer.register_load_state_dict_pre_hook(strip_state),
        optimizer.register_load_state_dict_post_hook(lambda o: _place(o, held), prepend=True),
    ):
        Optimizer.load_state_dict(optimizer, state_dict)


def run_closure(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


def _place(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=True):
        step_on_device = bool(group.get("fused") or group.get("capturable"))
        for index, param in zip(saved["params"], group["params"], strict=True):
            if index in state_dict["state"]:
                optimizer.state[param] = {
                    key: _placed(
                        value, None if key == "step" and not step_on_device else param.device
                    )
                    for key, value in state_dict["state"][index].items()
                }


def _placed(value: Any, device: torch.device | None) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to(device=device, copy=True)
    if isinstance(value, dict):
        return {key: _placed(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return type(value)(_placed(item, device) for item in value)
    return copy.copy(value)
