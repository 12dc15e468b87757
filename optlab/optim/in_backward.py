"""Optimizer step in the backward pass, so that the gradients never all exist at once."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from optlab.optim.groups import ParamGroup, Params
from optlab.optim.linked_group import LinkedGroup
from optlab.optim.per_parameter import PerParameter, sums_over_parameters
from optlab.optim.scaled_backward import backward_is_scaled, watch_grad_scalers
from optlab.optim.state import run_closure
from optlab.optim.wrapper import MakeOptimizer

# The hook on each parameter. An InBackward that is built for the same model, as on resuming, takes
# the parameter over: the older one's hook would run first and leave it no gradient.
_HOOKS = WeakTensorKeyDictionary()


class InBackward(PerParameter):
    """Updates each parameter as soon as its gradient is complete, then frees the gradient.

    The weights equal those of the same optimizer stepped after the backward pass. State is the
    inner optimizer's; what is saved is gradient memory (Lv et al., 2023, arXiv 2306.09782).

    Keep the usual loop: `step()` marks the end of an update. Whatever needs all gradients together
    cannot work: accumulation, clipping by the global norm, loss scaling, DistributedDataParallel,
    Prodigy and D-Adaptation. torch's own `clip_grad_norm_` finds no gradients and does nothing.

    Args:
        params: Parameters or groups.
        make_optimizer: Called once for each parameter, with a list of one group.

    Example:
        >>> model = torch.nn.Linear(4, 4)
        >>> optimizer = InBackward(model.parameters(), torch.optim.AdamW)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
    """

    def __init__(self, params: Params, make_optimizer: MakeOptimizer) -> None:
        self._updated: set[Tensor] = set()
        self._handles: list[Any] = []
        super().__init__(params, make_optimizer)

    def _kind(self) -> str:
        return "InBackward"

    def _build(self, group: ParamGroup) -> Optimizer:
        optimizer = super()._build(group)
        if sums_over_parameters(optimizer):
            raise ValueError(
                f"make_optimizer returned {type(optimizer).__name__}, which needs every gradient "
                "before it updates; InBackward frees each one as it arrives. Drop either."
            )
        if getattr(optimizer, "scaler", None) is not None:
            raise ValueError(
                "make_optimizer returned an optimizer with a loss scaler, which must see every "
                "gradient before the first update; InBackward cannot wait. Use bf16 without one."
            )
        return optimizer

    def _wrap(self, groups: list[ParamGroup]) -> list[LinkedGroup]:
        linked = super()._wrap(groups)
        self._attach([param for group in groups for param in group["params"]])
        return linked

    def _attach(self, params: list[Tensor]) -> None:
        watch_grad_scalers()
        # Weak, so that the model does not keep a discarded optimizer and its state alive.
        method = weakref.WeakMethod(self._on_gradient)

        def hook(param: Tensor) -> None:
            if (on_gradient := method()) is not None:
                on_gradient(param)

        for param in params:
            if param in _HOOKS:
                _HOOKS[param].remove()
            _HOOKS[param] = handle = param.register_post_accumulate_grad_hook(hook)
            self._handles.append(handle)

    @torch._disable_dynamo
    def _on_gradient(self, param: Tensor) -> None:
        if param.grad is None:
            return
        if backward_is_scaled():
            param.grad = None
            raise RuntimeError(
                "InBackward cannot work under a GradScaler, which must see every gradient before "
                "the first update. Use bf16 without a scaler, or call remove_hooks()."
            )
        if param in self._updated:
            param.grad = None
            raise RuntimeError(
                "InBackward got a second gradient for one parameter before step(). It updates in "
                "every backward pass, so it cannot accumulate gradients: use one larger batch. "
                "If you checkpoint shared weights, pass use_reentrant=False."
            )
        if not self._updated:
            try:
                self._check_model(type(self).__name__)
            except Exception:
                param.grad = None
                raise
        self._update(param)

    def _gets_gradient(self, param: Tensor) -> bool:
        """Also if the running backward pass has yet to reach it."""
        return param.grad is not None or (
            torch._C._current_graph_task_id() != -1
            and torch._C._will_engine_execute_node(get_gradient_edge(param).node)  # type: ignore[attr-defined]
        )

    @torch.no_grad()
    def _update(self, param: Tensor) -> None:
        # A backward pass inside autocast would run the optimizer's own matmuls in half precision.
        with torch.autocast(param.device.type, enabled=False):
            self._optimizers[param].step()
        param.grad = None
        self._updated.add(param)

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """End an update. Gradients that were assigned by hand are applied here."""
        loss = run_closure(closure)
        if not self._updated or any(param.grad is not None for param in self._frozen):
            self._check_model(type(self).__name__)
        self._refuse_late_gradients()
        for param in self._optimizers:
            if param.grad is not None:
                self._update(param)
        self._updated.clear()
        self._refresh_groups()
        return loss

    @torch._disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Start a new update. Gradients are always freed, since that is the point."""
        self._refuse_late_gradients()
        self._updated.clear()
        super().zero_grad(set_to_none=True)

    def _refuse_late_gradients(self) -> None:
        if any(param.grad is not None for param in self._updated):
            self._updated.clear()
            raise RuntimeError(
                "a gradient was written after InBackward had updated its parameter. "
                "DistributedDataParallel does that: it averages gradients too late for InBackward."
            )

    def clip_grad_norm(self, max_norm: float) -> NoReturn:
        raise ValueError(
            "clipping to max_norm needs every gradient at once; InBackward frees each one as it "
            "arrives. Drop either."
        )

    def remove_hooks(self) -> None:
        """Stop updating during backward. From then on, `step()` does the work."""
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_handles": [None] * len(self._handles)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        attached, self._handles = bool(self._handles), []
        self._attach(self._params() if attached else [])
