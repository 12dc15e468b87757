"""Checking the options of a parameter group."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from optlab.optim.fused.format import ROUNDINGS
from optlab.optim.groups import ParamGroup


def _real(test: Callable[[float], bool]) -> Callable[[Any], bool]:
    def check(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.numel() == 1 and test(value.item())
        return isinstance(value, Real) and not isinstance(value, bool) and test(float(value))

    return check


def _whole(least: int) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, Integral) and int(value) >= least


_fraction = _real(lambda x: 0 <= x < 1)
_NOT_NEGATIVE = (_real(lambda x: 0 <= x < math.inf), "a finite number, zero or more")
_POSITIVE = (_real(lambda x: 0 < x < math.inf), "a finite number above zero")
_FINITE = (_real(math.isfinite), "a finite number")

_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(("lr", "eps", "weight_decay", "momentum", "layer_scale"), _NOT_NEGATIVE),
    **dict.fromkeys(("d0", "d_coef"), _POSITIVE),
    **dict.fromkeys(("dampening", "r", "weight_lr_power"), _FINITE),
    **dict.fromkeys(
        ("seed", "param_offset", "warmup_steps", "log_every"),
        (_whole(0), "a whole number, zero or more"),
    ),
    "betas": (
        lambda x: isinstance(x, tuple | list) and len(x) == 2 and all(map(_fraction, x)),
        "two numbers from 0 to below 1",
    ),
    "beta3": (lambda x: x is None or _real(lambda y: 0 <= y <= 1)(x), "None or from 0 to 1"),
    "growth_rate": (_real(lambda x: x >= 1), "1 or more"),
    **dict.fromkeys(("slice_p", "workspace_bytes"), (_whole(1), "a whole number, 1 or more")),
    "state_bits": (lambda x: isinstance(x, int) and x in (4, 8), "8 or 4"),
    "rounding": (lambda x: x in ROUNDINGS, "one of " + ", ".join(ROUNDINGS)),
    "amsgrad": (lambda x: not x, "False (use torch.optim.AdamW for AMSGrad)"),
    "differentiable": (lambda x: not x, "False (the kernels are invisible to autograd)"),
}


def check_options(group: ParamGroup, positive: tuple[str, ...] = ()) -> None:
    """Raise ValueError, naming the option, if one is out of range."""
    for name, (test, expected) in {**_CHECKS, **dict.fromkeys(positive, _POSITIVE)}.items():
        if name in group and not test(group[name]):
            raise ValueError(f"{name} must be {expected}; got {group[name]!r}")
    if group.get("nesterov") and (group["momentum"] <= 0 or group.get("dampening")):
        raise ValueError("nesterov needs a momentum above zero and no dampening")
