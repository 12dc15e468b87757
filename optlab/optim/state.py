"""Loading optimizer state without changing its dtypes."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def load_state_exactly(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Load a torch-style `state_dict`, keeping every dtype and bit.

    torch's loader casts state to the parameter's dtype, which corrupts packed codes and flushes
    small fp32 moments to zero. So it gets the groups alone, and the state is placed here. Tensors
    are copied: the optimizer never shares memory with the dictionary that it loaded.
    """
    Optimizer.load_state_dict(optimizer, {"state": {}, "param_groups": state_dict["param_groups"]})
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=True):
        step_on_device = bool(group.get("fused") or group.get("capturable"))
        for index, param in zip(saved["params"], group["params"], strict=True):
            if index in state_dict["state"]:
                optimizer.state[param] = {
                    key: _placed(value, None if key == "step" and not step_on_device else param.device)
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
