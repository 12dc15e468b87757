"""GaLore with AdamW's moments in 8 bits."""

import warnings
from typing import Any

import torch
from torch import Tensor

from optlab.optim.galore.base import GaLoreOptimizer, ParamState, decay_weight
from optlab.optim.galore.moments8bit import adam_step, create_moments, page_moments
from optlab.optim.galore.subspace import Subspace
from optlab.optim.groups import ParamGroup, Params


class GaLoreAdamW8bit(GaLoreOptimizer):
    """GaLore on bitsandbytes' block-wise 8-bit AdamW (arXiv 2110.02861).

    With moments M and V of the projected gradient, c1 = 1 - beta1^t and c2 = 1 - beta2^t:

        step = lr * scale * back(M / c1 / (sqrt(V / c2) + eps))
        w = (w - step) * (1 - lr * weight_decay)

    Parameters that are not projected move exactly as under bitsandbytes' `AdamW8bit`. Each moment
    takes a byte per value and 4 bytes per block of 256, unless it has fewer than `min_8bit_size`
    values *after projection*: then it is fp32. The basis has the parameter's dtype. `is_paged`
    keeps moments of 100,000 values or more in CUDA managed memory. `projection` is as in
    `GaLoreAdamW`.

    >>> layer = torch.nn.Linear(32, 1024)
    >>> optimizer = GaLoreAdamW8bit(layer.parameters(), lr=0.01, rank=4)
    >>> layer(torch.ones(32)).sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[layer.weight]["exp_avg"].dtype
    torch.uint8
    """

    _rule = "adamw-8bit"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **projection: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "min_8bit_size": min_8bit_size,
            "is_paged": is_paged,
        }
        super().__init__(params, defaults, projection)

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        if any(param.dtype == torch.float64 for param in group["params"]):
            raise ValueError("params holds float64, which the 8-bit kernels lack; use GaLoreAdamW")

    def _update(
        self, weight: Tensor, grad: Tensor, subspace: Subspace, state: ParamState, group: ParamGroup
    ) -> None:
        if "exp_avg" not in state:
            # Not at construction: trainers may move the model to its device after that.
            if group["is_paged"] and not weight.is_cuda:
                message = f"is_paged needs CUDA, so the state on {weight.device.type} is not paged"
                warnings.warn(message, stacklevel=1)
            create_moments(grad, state, group)
        # The CUDA kernels would write past the end of smaller moments.
        if state["exp_avg"].shape != grad.shape:
            raise ValueError(
                f"the moments have shape {tuple(state['exp_avg'].shape)}, and the gradient "
                f"{tuple(grad.shape)}: they were made for another model or another rank"
            )
        lr = float(group["lr"])
        if subspace.is_whole:
            target = weight.contiguous()
            adam_step(target, grad, state, group, lr, group["weight_decay"])
            if target is not weight:
                weight.copy_(target)
            return
        # The kernel moves a parameter, so a zero one comes out holding the update.
        update = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
        adam_step(update, grad, state, group, 1.0, 0.0)
        subspace.add_to(weight, update, alpha=lr)
        decay_weight(weight, lr, group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for _, param, group in self._indexed():
            page_moments(self.state.get(param, {}), group)
