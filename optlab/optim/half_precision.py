"""Base class of the half-precision wrappers: loss scaling, clipping and overflow handling."""

import math
import sys
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from optlab.optim.dtensors import gathered, is_sharded
from optlab.optim.loss_scaler import DynamicLossScaler
from optlab.optim.packing import StateDict
from optlab.optim.state import run_closure
from optlab.optim.wrapper import Wrapper

HALF = (torch.float16, torch.bfloat16)
AggregateNorm = Callable[[Tensor], Tensor]


class _Pending:
    """The loss scale and multiplier not yet applied to the current gradients.

    It tracks the gradient tensors by identity, because `model.zero_grad()` drops them without
    notice, and their scale must not apply to the next ones.
    """

    def __init__(self) -> None:
        self.scale: float | None = None
        self.factor: Any = 1.0
        """A float, or a tensor after clipping that did not wait for the device."""
        self.norm: float | None = None
        self._grads: list[tuple[weakref.ref[Tensor], int]] = []

    def remember(self, grads: list[Tensor]) -> None:
        self._grads = [(weakref.ref(grad), grad._version) for grad in grads]

    def applies_to(self, grads: list[Tensor]) -> bool:
        return not {id(ref()) for ref, _ in self._grads}.isdisjoint(map(id, grads))

    def untouched(self, grads: list[Tensor]) -> bool:
        now = [(id(grad), grad._version) for grad in grads]
        return now == [(id(ref()), version) for ref, version in self._grads]

    @property
    def multiplier(self) -> float:
        return self.factor / (self.scale or 1.0)


class HalfPrecision(Wrapper):
    """Unscaling, `multiply_grads` and clipping become one factor, applied in fp32 by `step`.

    The methods run eagerly inside `torch.compile`, which cannot trace the tensors' versions.

    Attributes:
        step_skipped: Whether the last `step()` found a non-finite gradient and changed nothing.
        skipped_steps: How many did so far.
    """

    check_finite = True

    def _configure(
        self, scaler: DynamicLossScaler | None, aggregate_norm: AggregateNorm | None
    ) -> None:
        if scaler is not None and not isinstance(scaler, DynamicLossScaler):
            raise ValueError(
                f"scaler must be a DynamicLossScaler or None, not a {type(scaler).__name__}"
            )
        if aggregate_norm is not None and not callable(aggregate_norm):
            raise ValueError(f"aggregate_norm must be a function or None, not {aggregate_norm!r}")
        self.scaler = scaler
        self.aggregate_norm = aggregate_norm
        self.step_skipped = False
        self.skipped_steps = 0
        self._pending = _Pending()
        self._in_backward = False
        self._warned_unscaled = False

    def _apply(self, multiplier: float, release: bool) -> None:
        """Update with the gradients times `multiplier`. With `release`, free each once used."""
        raise NotImplementedError

    @torch._disable_dynamo
    def backward(self, loss: Tensor, **options: Any) -> None:
        """`loss.backward(**options)` with the loss scale. Call it for every micro-batch."""
        pending = self._current()
        scale = self.scaler.loss_scale if self.scaler else None
        # Earlier gradients must be in the units of the new ones before they are added up.
        carried = pending.factor * ((scale or 1.0) / (pending.scale or 1.0))
        if carried != 1.0:
            for grad in self._grads():
                grad.mul_(carried)
        self._pending = _Pending()
        self._in_backward = True
        try:
            (self.scaler.scale(loss) if self.scaler else loss).backward(**options)
        finally:
            self._in_backward = False
            self._pending.scale = scale
            self._pending.remember(self._grads())

    @torch._disable_dynamo
    def multiply_grads(self, c: float | Tensor) -> None:
        """Multiply the gradients by `c`. The product is taken in fp32, during `step`."""
        pending, grads = self._current(), self._grads()
        pending.factor *= float(c)
        if not pending.untouched(grads):
            pending.norm = None
            pending.remember(grads)

    @torch._disable_dynamo
    def clip_grad_norm(
        self, max_norm: float, aggregate_norm: AggregateNorm | None = None
    ) -> Tensor:
        """Clip the true, unscaled gradients, and return their norm before clipping.

        Args:
            max_norm: 0 only measures the norm.
            aggregate_norm: Turns this rank's norm into that of all ranks, in place of the
                constructor's. A norm that is not finite makes `step` skip.
        """
        if not max_norm >= 0:
            raise ValueError(f"max_norm must be 0 or more, not {max_norm!r}")
        pending, grads = self._current(), self._grads()
        norm = self._true_norm(aggregate_norm or self.aggregate_norm)
        if not self.check_finite:
            if max_norm > 0:
                pending.factor = pending.factor * (max_norm / (norm + 1e-6)).clamp(max=1.0)
            pending.remember(grads)
            return norm
        pending.norm = norm.item()
        pending.remember(grads)
        if max_norm > 0 and math.isfinite(pending.norm):
            pending.factor *= min(1.0, max_norm / (pending.norm + 1e-6))
        return norm

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update, or skip on overflow. Gradients that are scaled or not finite are freed."""
        loss = run_closure(closure)
        self._check_model(type(self).__name__)
        pending = self._current()
        self.step_skipped = self.check_finite and not self._gradients_are_finite(pending)
        unscaled = pending.scale is None and bool(self._grads())
        # torch.distributed.checkpoint steps on zeros to create the state. That is no training.
        scaler = None if unscaled and pending.norm == 0 else self.scaler
        if self.step_skipped:
            self.skipped_steps += 1
            self.zero_grad()
        else:
            if scaler and unscaled:
                self._warn_unscaled()
            with torch.no_grad():
                self._apply(pending.multiplier, release=pending.scale is not None)
            self._pending = _Pending()
            self._refresh_groups()
        if scaler:
            scaler.update(overflow=self.step_skipped)
        return loss

    def _gradients_are_finite(self, pending: _Pending) -> bool:
        if pending.norm is None or not pending.untouched(self._grads()):
            # Another rank's overflow, found while clipping, counts whatever happened since.
            pending.norm = (pending.norm or 0.0) + self._true_norm(self.aggregate_norm).item()
        return math.isfinite(pending.norm + pending.multiplier)

    @torch._disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._pending = _Pending()

    def _grads(self) -> list[Tensor]:
        return [grad for param in self._params() if (grad := param.grad) is not None]

    def _current(self) -> _Pending:
        if not self._pending.applies_to(self._grads()):
            self._pending = _Pending()
        return self._pending

    @torch.no_grad()
    def _true_norm(self, aggregate_norm: AggregateNorm | None) -> Tensor:
        norm = total_norm(self._grads(), self._params()[0].device) * abs(self._pending.multiplier)
        return torch.as_tensor(aggregate_norm(norm)) if aggregate_norm else norm

    def _adopt(self, first: int) -> None:
        super()._adopt(first)
        self._watch([param for group in self.param_groups[first:] for param in group["params"]])

    def _watch(self, params: list[Tensor]) -> None:
        method = weakref.WeakMethod(self._on_gradient)

        def hook(_param: Tensor) -> None:
            if (on_gradient := method()) is not None:
                on_gradient()

        for param in params:
            param.register_post_accumulate_grad_hook(hook)

    @torch._disable_dynamo
    def _on_gradient(self) -> None:
        if self._in_backward or self._pending.multiplier == 1.0:
            return
        if self._current().multiplier != 1.0:
            raise RuntimeError(
                "loss.backward() added to gradients that are still to be unscaled, multiplied or "
                "clipped. Use optimizer.backward(loss) throughout, or optimizer.zero_grad() first."
            )

    def _warn_unscaled(self) -> None:
        if not self._warned_unscaled:
            self._warned_unscaled = True
            warnings.warn(
                "These gradients did not come from optimizer.backward(loss), so they count as "
                "unscaled. The update is right, but the scaler does not guard against underflow.",
                stacklevel=6,
            )

    def _save_scaling(self) -> StateDict:
        scaler = self.scaler.state_dict() if self.scaler else None
        return {"scaler": scaler, "skipped_steps": self.skipped_steps}

    def _load_scaling(self, saved: StateDict) -> None:
        if self.scaler and saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        self.skipped_steps = saved["skipped_steps"]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_pending": _Pending()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._watch(self._params())


def total_norm(grads: list[Tensor], device: torch.device) -> Tensor:
    """The 2-norm of gradients together, summed in fp32, over all shards of a DTensor."""
    alike = defaultdict(list)
    for grad in grads:
        dense = grad.coalesce().values() if grad.is_sparse else grad
        layout = getattr(grad, "device_mesh", None), getattr(grad, "placements", None)
        alike[grad.device, grad.dtype, layout].append(dense)
    norms = [torch.zeros((), device=device)]
    for (_, dtype, _), tensors in alike.items():
        wide = torch.float32 if dtype in HALF else None
        if is_sharded(tensors[0]):  # torch 2.14 takes _foreach_norm's dtype for a DTensor's dim
            each = [torch.linalg.vector_norm(tensor, dtype=wide) for tensor in tensors]
        else:
            each = list(torch._foreach_norm(tensors, 2, dtype=wide))
        norm = gathered(torch.linalg.vector_norm(torch.stack(each)))
        norms.append(norm.to(device, torch.float32))
    return torch.linalg.vector_norm(torch.stack(norms))


def widened(param: Tensor) -> Tensor:
    """An fp32 copy of a half-precision parameter, for an optimizer to hold in its place."""
    if hasattr(param, "__tensor_flatten__") and not is_sharded(param):
        raise ValueError(
            f"params holds a quantized weight ({type(param).__name__}), and an fp32 copy of it "
            "would undo the saving. Drop either."
        )
    copy = nn.Parameter(param.detach().float())
    # bitsandbytes finds the options of single parameters, such as 32-bit state, by identity.
    if library := sys.modules.get("bitsandbytes.optim"):
        manager = library.GlobalOptimManager.get_instance()
        options = dict(manager.pid2config.get(id(param), {}))
        for module, name, config in manager.module_weight_config_triple:
            options |= config if getattr(module, name, None) is param else {}
        if options:
            manager.pid2config[id(copy)] = options
            weakref.finalize(copy, manager.pid2config.pop, id(copy), None)
    return copy


def scaled(grad: Tensor, multiplier: float | Tensor) -> Tensor:
    """A gradient times a number: a new fp32 tensor for a half one, and in place for others."""
    grad = grad.float() if grad.dtype in HALF else grad
    if isinstance(multiplier, Tensor):
        return grad.mul_(multiplier.to(grad.device))
    return grad if multiplier == 1.0 else grad.mul_(multiplier)
