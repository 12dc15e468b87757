"""Schedule-free AdamW in one pass."""

from typing import Any

import torch
from torch import Tensor

from optlab.optim.dtensors import local
from optlab.optim.fused import rules
from optlab.optim.fused.base import FusedOptimizer, Step
from optlab.optim.fused.batch import Call
from optlab.optim.fused.format import Field, float_field
from optlab.optim.fused.scalars import maximum, minimum, ratio
from optlab.optim.groups import ParamGroup, Params


class FusedScheduleFreeAdamW(FusedOptimizer):
    """`schedulefree.AdamWScheduleFree` (Defazio and others, arXiv 2405.15682) in one pass.

    The parameters hold the point y at which gradients are taken after `train()`, and the average x
    after `eval()`. Call `train()` before the first step, and `eval()` to evaluate or export. State
    is 8 bytes per parameter, in fp32 whatever the weights' dtype.

    The arguments are the original's, and `foreach` changes nothing; `rounding`, `seed` and
    `backend` are as in `CompactAdamW`.

    Example:
        >>> weight = torch.nn.Parameter(torch.ones(256))
        >>> optimizer = FusedScheduleFreeAdamW([weight])
        >>> optimizer.train()
        >>> weight.sum().backward()
        >>> optimizer.step()
    """

    _scalar_keys = ("k", "weight_sum", "lr_max", "scheduled_lr")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        *,
        rounding: str = "stochastic",
        seed: int = 0,
        backend: str = "auto",
    ) -> None:
        defaults: dict[str, Any] = {"lr": lr, "betas": betas, "eps": eps, "r": r}
        defaults.update(weight_decay=weight_decay, warmup_steps=warmup_steps)
        defaults.update(weight_lr_power=weight_lr_power, train_mode=False)
        defaults.update(k=0, weight_sum=0.0, lr_max=-1.0, scheduled_lr=0.0)
        super().__init__(params, {**defaults, "rounding": rounding, "seed": seed}, backend)
        if self.defaults["betas"][0] == 0:
            raise ValueError("betas[0] must be above zero: the average cannot be recovered at zero")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self.param_groups[-1]["train_mode"] = self.param_groups[0]["train_mode"]

    def _fields(self, group: ParamGroup) -> tuple[Field, ...]:
        return float_field("exp_avg_sq"), float_field("z", from_weights=True)

    def train(self) -> None:
        """Move the parameters to the training point."""
        self._switch(train_mode=True)

    def eval(self) -> None:
        """Move the parameters to the average."""
        self._switch(train_mode=False)

    @torch.no_grad()
    def _switch(self, train_mode: bool) -> None:
        for group in self.param_groups:
            if group["train_mode"] == train_mode:
                continue
            beta1 = group["betas"][0]
            for param in group["params"]:
                state = self.state.get(param, {})
                if "z" not in state:
                    continue
                weights, z = local(param), local(state["z"]).to(param.device)
                moved = _towards(weights, z, 1 - beta1 if train_mode else 1 - 1 / beta1)
                # A round trip would change 16-bit weights at every evaluation, so the training
                # point is saved and restored, except for weights that were overwritten meanwhile.
                if not train_mode and weights.dtype != torch.float32:
                    state["y"] = param.detach().clone()
                elif "y" in state:
                    y = local(state.pop("y")).to(weights)
                    moved = torch.where(_towards(y, z, 1 - 1 / beta1) == weights, y, moved)
                weights.copy_(moved)
            group["train_mode"] = train_mode

    def _gather(self) -> list[Any]:
        # torch.distributed.checkpoint creates the state by a step at lr 0. Until the first real
        # step, both modes have the same weights.
        if not all(group["train_mode"] for group in self.param_groups) and (
            self.state or any(group["lr"] != 0 for group in self.param_groups)
        ):
            raise RuntimeError("call optimizer.train() before step(), and eval() to evaluate")
        return super()._gather()

    def _update(self, step: Step) -> None:
        scalars = step.scalars
        for work in step.work:
            group = work.group
            beta1, beta2 = group["betas"]
            count = scalars.read(group, "k") + 1
            lr = scalars.of(group["lr"]) * minimum(count / max(group["warmup_steps"], 1), 1.0)
            lr_max = maximum(lr, scalars.read(group, "lr_max"))
            weight = count ** group["r"] * lr_max ** group["weight_lr_power"]
            weight_sum = scalars.read(group, "weight_sum") + weight
            share = ratio(weight, weight_sum)
            coefficients = [
                *(step.factor, 0.0, group["weight_decay"], lr, beta2, 1 - beta2, group["eps"]),
                *(1 / (1 - beta2**count), share, lr * (beta1 * (1 - share) - 1)),
            ]
            self._run(work, rules.SCHEDULE_FREE, Call(coefficients, step.skip))
            scalars.write(
                [group],
                step.applied,
                k=count,
                weight_sum=weight_sum,
                lr_max=lr_max,
                scheduled_lr=lr,
            )


def _towards(weights: Tensor, z: Tensor, share: float) -> Tensor:
    return torch.lerp(weights.float(), z, share).to(weights.dtype)
