"""torch's Muon for hidden matrices and its AdamW for everything else, as one optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Muon, Optimizer

from optlab.nn.roles import find_roles
from optlab.optim.groups import ParamGroup, Params, split_by_decay
from optlab.optim.regrouping import accept_earlier_groups, record_earlier_groups


def muon_groups(model: nn.Module, **_options: Any) -> list[ParamGroup]:
    """Muon takes the matrices, except embeddings and the output layer, as its authors advise."""
    hidden = {id(param) for param in find_roles(model)["matrices"] if param.ndim == 2}
    groups = [
        group | {"params": params, "use_muon": use_muon}
        for use_muon in (True, False)
        for group in split_by_decay(model.parameters(), model)
        if (params := [param for param in group["params"] if use_muon == (id(param) in hidden)])
    ]
    if not any(group["use_muon"] for group in groups):
        raise ValueError("Muon needs a hidden 2-D weight, and this model has none. Use adamw.")
    record_earlier_groups(model, groups)
    return groups


class MuonWithAdamW(Optimizer):
    """Groups with `use_muon` get Muon; the others get AdamW, at `adamw_lr` if that is set.

    A group without the key gets Muon if all its tensors are matrices. With the default
    `adjust_lr_fn`, Muon's updates are as large as AdamW's, so that one lr serves both (Liu et al.,
    arXiv 2502.16982). State is 4 bytes per fp32 parameter under Muon, and 8 under AdamW.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: str = "match_rms_adamw",
        weight_decay: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adamw_lr: float | None = None,
    ) -> None:
        # torch's classes check the options and do the arithmetic, on this one's groups and state.
        placeholder = [torch.zeros(1, 1)]
        self._muon = Muon(
            placeholder,
            lr,
            weight_decay,
            momentum,
            nesterov,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )
        self._adamw = AdamW(placeholder, adamw_lr or lr, betas, eps, weight_decay)
        super().__init__(params, {})  # type: ignore[arg-type]
        self.defaults = {"lr": lr, "weight_decay": weight_decay}
        self.register_load_state_dict_pre_hook(accept_earlier_groups)

    def add_param_group(self, param_group: ParamGroup) -> None:
        params = param_group["params"]
        params = [params] if isinstance(params, torch.Tensor) else list(params)
        tensors = [param[1] if isinstance(param, tuple) else param for param in params]
        use_muon = param_group.get("use_muon", all(tensor.ndim == 2 for tensor in tensors))
        if use_muon and any(tensor.ndim != 2 for tensor in tensors):
            raise ValueError("use_muon needs 2-D parameters")
        defaults = (self._muon if use_muon else self._adamw).defaults
        super().add_param_group(defaults | param_group | {"params": params, "use_muon": use_muon})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_muon": self._muon, "_adamw": self._adamw}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for rule, use_muon in ((self._muon, True), (self._adamw, False)):
            rule.param_groups = [each for each in self.param_groups if each["use_muon"] == use_muon]
            rule.state = self.state
            rule.step()
        return loss
