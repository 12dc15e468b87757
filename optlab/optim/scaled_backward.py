"""Telling, during a backward pass, whether `torch.amp.GradScaler` has scaled its loss.

A GradScaler first meets the optimizer after the backward pass, which is too late for one that
updates during it. So its `scale` method is wrapped, to mark the losses. Their values stay the same.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler


class _ScaledPass:
    """The autograd engine holds this until the pass ends, also if it ends in an error."""

    def __call__(self) -> None:
        _RUNNING.discard(self)


_RUNNING: weakref.WeakSet[_ScaledPass] = weakref.WeakSet()


def backward_is_scaled() -> bool:
    return bool(_RUNNING)


@functools.cache
def watch_grad_scalers() -> None:
    original = GradScaler.scale

    @functools.wraps(original)
    def scale(self: GradScaler, outputs: Any) -> Any:
        scaled = original(self, outputs)
        return _marked(scaled) if self.is_enabled() else scaled

    GradScaler.scale = scale  # type: ignore[method-assign]


@torch._disable_dynamo
def _marked(outputs: Any) -> Any:
    if isinstance(outputs, Tensor):
        if outputs.requires_grad:
            outputs.register_hook(_begin)
        return outputs
    each = map(_marked, outputs)
    return type(outputs)(each) if isinstance(outputs, list | tuple) else each


@torch._disable_dynamo
def _begin(_grad: Tensor) -> None:
    _RUNNING.add(running := _ScaledPass())
    torch.autograd.Variable._execution_engine.queue_callback(running)
