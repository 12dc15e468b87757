"""Dynamic loss scaling for fp16 training."""

import math
from typing import Any

import torch
from torch import Tensor

_VERSION = 1
_COUNTERS = ("attempts", "last_overflow", "last_rescale", "overflows_since_rescale")


class DynamicLossScaler:
    """A loss scale that shrinks on overflow and grows after a window of clean steps.

    The rules are fairseq's (Ott et al., 2018, "Scaling Neural Machine Translation"). Every overflow
    skips its update and restarts the window, even one that the tolerance forgives.

    Args:
        init_scale: The first scale.
        scale_window: Clean steps before the scale grows. The default, 2**14 / world_size /
            accumulation, is a fixed number of micro-batches.
        tolerance: The share of steps since the last change that must overflow to shrink the scale.
        threshold: The scale never shrinks below this.
        min_loss_scale: Shrinking to this or below raises FloatingPointError: training has diverged.
        scale_factor: By how much the scale grows and shrinks.
        world_size: Data-parallel ranks; by default, those of the default process group.
        accumulation: Micro-batches per update.

    Example:
        >>> scaler = DynamicLossScaler(init_scale=8, scale_window=3)
        >>> scaler.update(overflow=True)
        >>> scaler.loss_scale
        4.0
    """

    def __init__(
        self,
        init_scale: float = 2.0**15,
        scale_window: int | None = None,
        tolerance: float = 0.0,
        threshold: float | None = None,
        min_loss_scale: float = 1e-4,
        *,
        scale_factor: float = 2.0,
        world_size: int | None = None,
        accumulation: int = 1,
    ) -> None:
        if world_size is None:
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            world_size = torch.distributed.get_world_size() if distributed else 1
        _check_count("world_size", world_size)
        _check_count("accumulation", accumulation)
        if scale_window is None:
            scale_window = max(1, 2**14 // (world_size * accumulation))
        _check_count("scale_window", scale_window)
        _check_above("init_scale", init_scale, 0)
        _check_above("scale_factor", scale_factor, 1)
        if threshold is not None:
            _check_above("threshold", threshold, 0)
        if not (isinstance(tolerance, int | float) and 0 <= tolerance <= 1):
            raise ValueError(f"tolerance must be between 0 and 1, not {tolerance!r}")
        if not (isinstance(min_loss_scale, int | float) and 0 <= min_loss_scale <= init_scale):
            raise ValueError(
                f"min_loss_scale must be between 0 and init_scale ({init_scale}), "
                f"not {min_loss_scale!r}"
            )
        self.loss_scale = float(init_scale)
        self.scale_window = scale_window
        self.tolerance = tolerance
        self.threshold = threshold
        self.min_loss_scale = min_loss_scale
        self.scale_factor = scale_factor
        self.attempts = 0
        self.last_overflow = -1
        self.last_rescale = -1
        self.overflows_since_rescale = 0

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the scale, in fp32 at least, where the product cannot overflow fp16."""
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.loss_scale

    def update(self, overflow: bool = False) -> None:
        """Record one attempted step.

        Raises:
            FloatingPointError: The scale would fall to `min_loss_scale`. It stays as it was.
        """
        if overflow:
            self._back_off()
        elif (self.attempts - self.last_overflow) % self.scale_window == 0:
            self.loss_scale *= self.scale_factor
            self.last_rescale = self.attempts
        self.attempts += 1

    def check_overflow(self, grad_norm: float | Tensor) -> None:
        """For loops written for fairseq: record a non-finite norm, and raise OverflowError."""
        if not math.isfinite(grad_norm):
            self.update(overflow=True)
            raise OverflowError(f"the gradients overflowed; the loss scale is {self.loss_scale}")

    def _back_off(self) -> None:
        self.last_overflow = self.attempts
        self.overflows_since_rescale += 1
        scale = self.loss_scale
        # No step lies between the two when a caller goes on after the fatal error.
        steps = max(1, self.attempts - self.last_rescale)
        if self.overflows_since_rescale / steps >= self.tolerance:
            scale = max(scale / self.scale_factor, float(self.threshold or 0))
            self.last_rescale = self.attempts
            self.overflows_since_rescale = 0
        if scale <= self.min_loss_scale:
            raise FloatingPointError(
                f"the gradients overflow even at a loss scale of {self.loss_scale:g}, and "
                f"min_loss_scale is {self.min_loss_scale:g}. Lower the lr, or train in bf16."
            )
        self.loss_scale = scale

    def state_dict(self) -> dict[str, Any]:
        """The scale and the counters. The settings stay with the constructor."""
        counters = {name: getattr(self, name) for name in _COUNTERS}
        return {"version": _VERSION, "loss_scale": self.loss_scale, **counters}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("version", 0) > _VERSION:
            raise ValueError("state_dict comes from a newer optlab; upgrade to load it")
        names = ("loss_scale", *_COUNTERS)
        if missing := [name for name in names if name not in state_dict]:
            raise ValueError(f"state_dict is not a DynamicLossScaler's: it lacks {missing[0]}")
        for name in names:
            setattr(self, name, state_dict[name])


def _check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")


def _check_above(name: str, value: Any, bound: float) -> None:
    if not (isinstance(value, int | float) and bound < value < math.inf):
        raise ValueError(f"{name} must be a finite number above {bound}, not {value!r}")
