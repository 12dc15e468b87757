"""torch's Muon for hidden matrices and its AdamW for everything else, as one optimizer."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Muon, Optimizer

from optlab.optim.groups import ParamGroup, Params
from optlab.optim.matrices import Layout, find_layouts, group_by_layout
from optlab.optim.model_changes import check_model
from optlab.optim.regrouping import accept_earlier_groups, record_earlier_groups
from optlab.optim.state import run_closure


def muon_groups(model: nn.Module, **_options: Any) -> list[ParamGroup]:
    """Hidden matrices and filters, then stacked experts, then AdamW's groups. Nothing is split."""
    layouts = {param: Layout(layout.stacked) for param, layout in find_layouts(model).items()}
    groups = group_by_layout(model, layouts)
    record_earlier_groups(model, groups)
    return groups


class MuonWithAdamW(Optimizer):
    """Groups with `use_muon` get Muon; the others get AdamW, at `adamw_lr` if that is set.

    A group without the key gets Muon unless it has a vector. Filters are flattened to matrices, and
    in a `stacked` group each tensor holds one matrix for each expert. With the default
    `adjust_lr_fn`, Muon's updates are as large as AdamW's, so that one lr serves both (Liu et al.,
    arXiv 2502.16982). State is 4 bytes per fp32 parameter under Muon, and 8 under AdamW.
    """

    follows_casts = False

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
        # OneCycleLR and CyclicLR look for the momentum here, and cycle Muon's.
        self.defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        self.register_load_state_dict_pre_hook(accept_earlier_groups)

    def add_param_group(self, param_group: ParamGroup) -> None:
        params = param_group["params"]
        params = [params] if isinstance(params, torch.Tensor) else list(params)
        tensors = [param[1] if isinstance(param, tuple) else param for param in params]
        use_muon = param_group.get("use_muon", all(tensor.ndim >= 2 for tensor in tensors))
        for tensor in tensors if use_muon else ():
            Layout(param_group.get("stacked", False)).check(tensor.shape)
        defaults = (self._muon if use_muon else self._adamw).defaults
        super().add_param_group(defaults | param_group | {"params": params, "use_muon": use_muon})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_muon": self._muon, "_adamw": self._adamw}

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = run_closure(closure)
        check_model(self, type(self).__name__, follows_casts=self.follows_casts)
        self._adamw.param_groups = [each for each in self.param_groups if not each["use_muon"]]
        self._adamw.state = self.state
        self._adamw.step()
        with torch.no_grad():
            for group in self.param_groups:
                for param in group["params"] if group["use_muon"] else ():
                    if param.grad is not None and param.numel():
                        self._step_muon(param, param.grad, group)
        return loss

    def _step_muon(self, param: Tensor, grad: Tensor, group: ParamGroup) -> None:
        """torch's Muon takes matrices alone, so it gets views of the tensor, one for each."""
        if grad.is_sparse:
            raise RuntimeError("Muon does not support sparse gradients")
        state = self.state[param]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(grad)
        kept = state["momentum_buffer"]
        # Without Nesterov, torch normalises a bf16 buffer in place, so it must work on a copy.
        spoils = kept.dtype == torch.bfloat16 and not group["nesterov"]
        tensors = [param.detach(), grad, kept.clone() if spoils else kept]
        if param.ndim > 2:
            shape = Layout(group.get("stacked", False)).sizes(param.shape)
            stacks = [tensor.contiguous().view(shape) for tensor in tensors]
            matrices, grads, buffers = (stack.unbind() for stack in stacks)
        else:
            matrices, grads, buffers = ((tensor,) for tensor in tensors)
        self._muon.param_groups = [group | {"params": list(matrices)}]
        self._muon.state = defaultdict(dict)
        for matrix, matrix_grad, buffer in zip(matrices, grads, buffers, strict=True):
            matrix.grad_dtype = None
            matrix.grad, self._muon.state[matrix] = matrix_grad, {"momentum_buffer": buffer}
        self._muon.step()
        self._muon.param_groups, self._muon.state = [], defaultdict(dict)
        for index in (0, 2) if param.ndim > 2 else ():
            if not tensors[index].is_contiguous():  # as channels_last filters are
                tensors[index].copy_(stacks[index].view_as(param))
        if spoils:
            kept.lerp_(grad, 1 - group["momentum"])
