"""torch's Muon for hidden matrices and its AdamW for everything else, as one optimizer."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Muon, Optimizer

from optlab.optim.groups import ParamGroup, Params, split_by_decay

_HEADS = ("head", "lm_head", "classifier", "score")
_HEADS_IF_LAST = ("fc", "output")


def muon_groups(model: nn.Module, **_options: Any) -> list[ParamGroup]:
    """Muon takes the matrices, except embeddings and the output layer, as its authors advise."""
    outer = {id(p) for module in _outer_layers(model) for p in module.parameters(recurse=False)}
    groups = []
    for group in split_by_decay(model.parameters(), model):
        decays = "weight_decay" not in group  # the other group holds the biases and norms
        for use_muon in (True, False):
            params = [
                param
                for param in group["params"]
                if use_muon == (decays and param.ndim == 2 and id(param) not in outer)
            ]
            if params:
                groups.append(group | {"params": params, "use_muon": use_muon})
    if not any(group["use_muon"] for group in groups):
        raise ValueError("Muon needs a hidden 2-D weight, and this model has none. Use adamw.")
    return sorted(groups, key=lambda group: not group["use_muon"])


def _outer_layers(model: nn.Module) -> Iterator[nn.Module]:
    declared = getattr(model, "get_output_embeddings", lambda: None)()
    linears = [module for module in model.modules() if hasattr(module, "out_features")]
    for name, module in model.named_modules():
        own_name = name.rpartition(".")[2]
        # Hidden layers have these names too.
        last = own_name in _HEADS_IF_LAST and len(linears) > 1 and module is linears[-1]
        embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if embedding or own_name in _HEADS or last or module is declared:
            yield module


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
