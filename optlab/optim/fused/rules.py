"""The update rules, in plain torch. The C and Triton kernels follow them exactly.

A rule is elementwise fp32 arithmetic. It knows nothing of how state is stored or how work is
launched. It takes the weights `w`, the gradient `g`, the list of its state `s` (which it updates)
and its coefficients, and returns the new weights followed by any terms to be summed.

Every coefficient list starts with two that the loop applies: the factor for the gradient, and the
L2 penalty that joins the gradient of a `coupled` rule.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from optlab.optim.fused.rounding import fma, root

COEFFICIENTS = 12
# Keeps 0 / 0 out of a block's padding when eps is zero.
LEAST_EPS = 2.0**-60
FROM_UNIT = 5  # its position among AdamW's coefficients
State = list[Tensor]
Outputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Rule:
    apply: Callable[..., Outputs]
    storage: Literal["none", "momentum", "adam", "floats"]
    #: The keys of its state tensors, in the order that kernels take them.
    slots: tuple[str, ...] = ()
    coupled: bool = False
    #: Whether it writes the weights.
    moves: bool = True
    #: Whether a later rule finishes the step, and counts it.
    prepares: bool = False
    sums: bool = False
    #: Whether it visits only every `stride`-th element.
    sampled: bool = False

    @property
    def counts_step(self) -> bool:
        return self.moves and not self.prepares


def _squares(w: Tensor, g: Tensor, s: State) -> Outputs:
    return w, g * g


def _sgd(w: Tensor, g: Tensor, s: State, lr: float) -> Outputs:
    return (w - g * lr,)


def _sgd_momentum(
    w: Tensor, g: Tensor, s: State, lr: float, beta: float, gain: float, of_g: float, of_m: float
) -> Outputs:
    s[0] = s[0] * beta + g * gain
    return (w - (g * of_g + s[0] * of_m) * lr,)


def _lion(w: Tensor, g: Tensor, s: State, *c: float) -> Outputs:
    keep, lr, beta1, gain1, beta2, gain2 = c
    blend = s[0] * beta1 + g * gain1
    s[0] = s[0] * beta2 + g * gain2
    # The sign of NaN is zero, which would hide a diverged run; the product keeps it NaN.
    return (w * keep - (blend.sign() + blend * 0) * lr,)


def _adamw(w: Tensor, g: Tensor, s: State, *c: float) -> Outputs:
    """The state is the quotient m / (rms + eps), and the rms, which is the square root of v.

    Some products are done once for a block or a step, and not for each element. The quotient comes
    as its codes, with their scales in `s[2]`. `g` comes multiplied by sqrt(1 - beta2), and m and
    the quotient are in the unit in which m adds that `g` as it is. `to_unit` includes beta1, and
    the new scales are multiplied by `from_unit`.
    """
    keep, lr, to_unit, _from_unit, beta2, eps, limit, last_eps = c
    scale = s[2] * to_unit
    momentum = fma(s[0], fma(s[1], scale, scale * last_eps), g)
    s[1] = root(fma(g, g, s[1] * beta2 * s[1]))
    quotient = momentum / (s[1] + eps)
    s[0] = quotient.clamp(-limit, limit)
    return (fma(quotient, -lr, w * keep),)


def _prodigy_estimate(w: Tensor, g: Tensor, s: State, beta3: float, gain3: float) -> Outputs:
    s[0] = s[0] * beta3 + g * gain3
    return w, g * (s[1] - w), s[0].abs()


def _prodigy_rms(w: Tensor, g: Tensor, s: State, *c: float) -> Outputs:
    decay, lr, beta2, gain2, eps, _, gain1 = c
    s[0] = s[0] * beta2 + g * gain2 * g
    return (w - w * decay - g * gain1 / (root(s[0]) + eps) * lr,)


def _prodigy_adam(w: Tensor, g: Tensor, s: State, *c: float) -> Outputs:
    decay, lr, beta2, gain2, eps, beta1, gain1 = c
    s[0] = s[0] * beta2 + g * gain2 * g
    s[1] = s[1] * beta1 + g * gain1
    return (w - w * decay - s[1] / (root(s[0]) + eps) * lr,)


def _dadapt_adam(w: Tensor, g: Tensor, s: State, *c: float) -> Outputs:
    decay, lr, beta2, gain2, eps, beta1, gain1, beta3, gain3 = c
    agreement = g * (s[2] / (root(s[0]) + eps))
    s[2] = s[2] * beta3 + g * gain3
    (w,) = _prodigy_adam(w, g, s, decay, lr, beta2, gain2, eps, beta1, gain1)
    return w, agreement, s[2].abs()


def _schedule_free(w: Tensor, g: Tensor, s: State, *c: float) -> Outputs:
    decay, lr, beta2, gain2, eps, unbias, towards_z, along_g = c
    s[0] = s[0] * beta2 + g * gain2 * g
    g = g / (root(s[0] * unbias) + eps) + w * decay
    w = w + (s[1] - w) * towards_z + g * along_g
    s[1] = s[1] - g * lr
    return (w,)


def _muon_momentum(
    w: Tensor, g: Tensor, s: State, beta: float, gain: float, of_g: float, of_m: float
) -> Outputs:
    """`w` is a buffer, which takes the direction that is to be orthogonalised."""
    s[0] = s[0] * beta + g * gain
    return (g * of_g + s[0] * of_m,)


def _muon_apply(
    w: Tensor, g: Tensor, s: State, keep: float, lr: float, keep_growing: float
) -> Outputs:
    """`g` is the orthogonalised direction. Weights that it enlarges have a decay of their own."""
    return ((w * keep_growing).where(g * w < 0, w * keep) - g * lr,)


_MOMENTUM = ("momentum_codes", "momentum_scales")

SQUARES = Rule(_squares, "none", moves=False, sums=True)
SGD = Rule(_sgd, "none", coupled=True)
SGD_MOMENTUM = Rule(_sgd_momentum, "momentum", _MOMENTUM, coupled=True)
LION = Rule(_lion, "momentum", _MOMENTUM)
ADAMW = Rule(_adamw, "adam", (*_MOMENTUM, "rms_codes", "rms_grids"))
PRODIGY_ESTIMATE = Rule(
    _prodigy_estimate, "floats", ("s", "p0"), coupled=True, moves=False, sums=True, sampled=True
)
PRODIGY_RMS = Rule(_prodigy_rms, "floats", ("exp_avg_sq",), coupled=True)
PRODIGY_ADAM = Rule(_prodigy_adam, "floats", ("exp_avg_sq", "exp_avg"), coupled=True)
DADAPT_ADAM = Rule(_dadapt_adam, "floats", ("exp_avg_sq", "exp_avg", "s"), coupled=True, sums=True)
SCHEDULE_FREE = Rule(_schedule_free, "floats", ("exp_avg_sq", "z"))
MUON_MOMENTUM = Rule(_muon_momentum, "momentum", _MOMENTUM, prepares=True)
MUON_APPLY = Rule(_muon_apply, "none")

#: Kernels know a rule by its position here.
RULES = (
    *(SQUARES, SGD, SGD_MOMENTUM, LION, ADAMW),
    *(PRODIGY_ESTIMATE, PRODIGY_RMS, PRODIGY_ADAM, DADAPT_ADAM, SCHEDULE_FREE),
    *(MUON_MOMENTUM, MUON_APPLY),
)


def eps_at(eps: Tensor, beta2: float, step: int) -> Tensor:
    """Adam's eps, in the units of an rms that has no bias correction."""
    return (eps * math.sqrt(1 - beta2**step)).clamp(min=LEAST_EPS)


def quotient_limit(beta1: float, beta2: float) -> float:
    """The largest m / rms that is stored.

    It stays under this unless beta1 is near or above sqrt(beta2). There it grows without bound once
    an element's gradient dies, and would take its whole block's precision.
    """
    return max(8.0, 4 * (1 - beta1) / (1 - beta2) ** 0.5)


def at_step(rule: Rule, c: Tensor, betas: tuple[float, float], step: int) -> Tensor:
    """Fold what depends on a tensor's own step count into its fp32 coefficients."""
    sgd_gain, lr, eps, last_eps = 4, 3, 7, 9  # their positions
    c = c.clone()
    if rule is SGD_MOMENTUM and step == 1:
        c[sgd_gain] = 1  # torch starts the buffer at the first gradient, undampened.
    if rule is ADAMW:
        c[lr] *= math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step)
        c[last_eps], c[eps] = (eps_at(c[eps], betas[1], count) for count in (step - 1, step))
    return c
