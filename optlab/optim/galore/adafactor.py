"""GaLore with Adafactor's update rule."""

import math
from typing import Any

import torch
from torch import Tensor

from optlab.optim.galore.base import GaLoreOptimizer, ParamState, decay_weight
from optlab.optim.galore.options import NON_NEGATIVE, RULES, optional, pair
from optlab.optim.galore.subspace import Subspace
from optlab.optim.groups import ParamGroup, Params


class GaLoreAdafactor(GaLoreOptimizer):
    """Adafactor (arXiv 1804.04235) on a low-rank projection of each gradient.

    The projected gradient is divided by the root of its second moment, which is kept as row and
    column means and forgets at the rate t^decay_rate. The result is clipped to a root mean square
    of `clip_threshold`, multiplied by the step size, averaged if `beta1` is set, and projected
    back. Weights decay before the update.

    The step size is `lr` or, without one, min(0.01, 1 / sqrt(t)); a scheduler needs an `lr`.
    `scale_parameter` multiplies it by the weight's root mean square. Arithmetic and state are at
    least fp32: `rank * min(m, n) + max(m, n) + rank` values for an m x n matrix with
    `proj_type="std"`, and `rank * max(m, n)` more with `beta1`. `projection` is as in
    `GaLoreAdamW`.

    >>> layer = torch.nn.Linear(32, 64)
    >>> optimizer = GaLoreAdafactor(layer.parameters(), lr=0.01, scale_parameter=False, rank=4)
    >>> layer(torch.ones(32)).sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[layer.weight]["exp_avg_sq_col"].shape
    torch.Size([4])
    """

    _rule = "adafactor"
    _rules = RULES | {"lr": optional(NON_NEGATIVE), "eps": pair(NON_NEGATIVE)}

    def __init__(
        self,
        params: Params,
        lr: float | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool | None = None,
        warmup_init: bool = False,
        **projection: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "eps": eps,
            "clip_threshold": clip_threshold,
            "decay_rate": decay_rate,
            "beta1": beta1,
            "weight_decay": weight_decay,
            "scale_parameter": scale_parameter,
            "relative_step": relative_step,
            "warmup_init": warmup_init,
        }
        super().__init__(params, defaults, projection)

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        relative = group["lr"] is None
        if group["relative_step"] not in (None, relative):
            needs = "an lr" if relative else "lr=None, since it sets the step size itself"
            raise ValueError(f"relative_step={group['relative_step']} needs {needs}")
        if group["warmup_init"] and not relative:
            raise ValueError("warmup_init needs lr=None; with an lr, warm up with a scheduler")

    def _working_dtype(self, param: Tensor) -> torch.dtype:
        return torch.promote_types(super()._working_dtype(param), torch.float32)

    def _update(
        self, weight: Tensor, grad: Tensor, subspace: Subspace, state: ParamState, group: ParamGroup
    ) -> None:
        step_size = _step_size(weight, state["step"], group)
        update = _inverse_root_of_second_moment(grad, state, group).mul_(grad)
        update.div_((_rms(update) / group["clip_threshold"]).clamp_(min=1.0)).mul_(step_size)
        if group["beta1"] is not None:
            if "exp_avg" not in state:
                state["exp_avg"] = torch.zeros_like(grad)
            update = state["exp_avg"].mul_(group["beta1"]).add_(update, alpha=1 - group["beta1"])
        decay_weight(weight, step_size, group)
        subspace.add_to(weight, update, alpha=-1.0)


def _step_size(weight: Tensor, step: int, group: ParamGroup) -> Tensor | float:
    if group["lr"] is None:
        size = min(1e-6 * step if group["warmup_init"] else 1e-2, 1 / math.sqrt(step))
    else:
        size = float(group["lr"])
    # Left as a tensor: reading it would wait for the device.
    return _rms(weight).clamp_(min=group["eps"][1]) * size if group["scale_parameter"] else size


def _inverse_root_of_second_moment(grad: Tensor, state: ParamState, group: ParamGroup) -> Tensor:
    beta2 = 1 - state["step"] ** group["decay_rate"]

    def average(key: str, value: Tensor) -> Tensor:
        if key not in state:
            state[key] = torch.zeros_like(value)
        return state[key].mul_(beta2).add_(value, alpha=1 - beta2)

    # One square that overflowed would spread through its row's and column's means as NaN.
    limits = torch.finfo(grad.dtype)
    squares = grad.square().add_(group["eps"][0]).clamp_(max=limits.max * 1e-8)
    if grad.ndim < 2:
        return average("exp_avg_sq", squares).rsqrt()
    rows = average("exp_avg_sq_row", squares.mean(-1))
    columns = average("exp_avg_sq_col", squares.mean(-2))
    row_factor = (rows / rows.mean(-1, keepdim=True)).clamp_(min=limits.tiny).rsqrt_()
    return torch.mul(row_factor.unsqueeze(-1), columns.rsqrt().unsqueeze(-2), out=squares)


def _rms(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor) / math.sqrt(tensor.numel())
