"""GaLore with AdamW's update rule."""

import math
from typing import Any

import torch
from torch import Tensor

from optlab.optim.galore.base import GaLoreOptimizer, ParamState, decay_weight
from optlab.optim.galore.subspace import Subspace
from optlab.optim.groups import ParamGroup, Params


class GaLoreAdamW(GaLoreOptimizer):
    """AdamW with its moments in a low-rank subspace of each gradient (arXiv 2403.03507).

    With moments M and V of the projected gradient, c1 = 1 - beta1^t and c2 = 1 - beta2^t:

        step = lr * scale * back(sqrt(c2) / c1 * M / (sqrt(V) + eps))
        w = (w - step) * (1 - lr * weight_decay)

    This is galore-torch's rule. torch's AdamW differs: it corrects V before adding eps, and decays
    first. State has the parameter's dtype: `2 * rank * max(m, n) + rank * min(m, n)` values for an
    m x n matrix with `proj_type="std"`, and two per value for a parameter that is not projected.

    `projection` takes `rank`, `update_proj_gap`, `scale`, `proj_type`, `svd` and `seed`, which are
    also group keys. `no_deprecation_warning` lets calls written for galore-torch run.

    >>> layer = torch.nn.Linear(32, 64)
    >>> optimizer = GaLoreAdamW(layer.parameters(), lr=0.01, rank=4, scale=0.25)
    >>> layer(torch.ones(32)).sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[layer.weight]["exp_avg"].shape
    torch.Size([64, 4])
    """

    _rule = "adamw"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = True,
        **projection: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "correct_bias": correct_bias,
        }
        super().__init__(params, defaults, projection)

    def _update(
        self, weight: Tensor, grad: Tensor, subspace: Subspace, state: ParamState, group: ParamGroup
    ) -> None:
        if "exp_avg" not in state:
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(grad), torch.zeros_like(grad)
        beta1, beta2 = group["betas"]
        exp_avg = state["exp_avg"].mul_(beta1).add_(grad, alpha=1 - beta1)
        exp_avg_sq = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        denominator = exp_avg_sq.sqrt().add_(group["eps"])
        update = torch.div(exp_avg, denominator, out=denominator)
        step_size = lr = float(group["lr"])
        if group["correct_bias"]:
            step_size *= math.sqrt(1 - beta2 ** state["step"]) / (1 - beta1 ** state["step"])
        subspace.add_to(weight, update, alpha=-step_size)
        decay_weight(weight, lr, group)
