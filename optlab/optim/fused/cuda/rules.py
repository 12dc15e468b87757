# mypy: ignore-errors
"""The update rules, operation for operation as in `../rules.py`."""

import triton
import triton.language as tl

from optlab.optim.fused import rules


def _number(rule: rules.Rule) -> tl.constexpr:
    return tl.constexpr(rules.RULES.index(rule))


SQUARES = _number(rules.SQUARES)
SGD = _number(rules.SGD)
SGD_MOMENTUM = _number(rules.SGD_MOMENTUM)
LION = _number(rules.LION)
ADAMW = _number(rules.ADAMW)
PRODIGY_ESTIMATE = _number(rules.PRODIGY_ESTIMATE)
PRODIGY_RMS = _number(rules.PRODIGY_RMS)
DADAPT_ADAM = _number(rules.DADAPT_ADAM)
SCHEDULE_FREE = _number(rules.SCHEDULE_FREE)
MUON_MOMENTUM = _number(rules.MUON_MOMENTUM)
MUON_APPLY = _number(rules.MUON_APPLY)
LEAST_EPS = tl.constexpr(rules.LEAST_EPS)


@triton.jit
def step_factors(step, log_beta1, log_beta2):
    """What `apply` needs of a tensor's step count. In fp32, 1 - beta^step would lose its digits."""
    count = step.to(tl.float64)
    second = tl.sqrt(1 - tl.exp(count * log_beta2))
    last_second = tl.sqrt(1 - tl.exp((count - 1) * log_beta2))
    ratio = second / (1 - tl.exp(count * log_beta1))
    return ratio.to(tl.float32), second.to(tl.float32), last_second.to(tl.float32)


@triton.jit
def apply(w, g, a, b, third, c, own, RULE: tl.constexpr, COUPLED: tl.constexpr):
    """Returns the weights, the three states, and two terms to add up.

    `c` points at the coefficients, and `own` at this tensor's step factors and first-step flag.
    """
    if COUPLED:
        g = g + w * tl.load(c + 1)
    first_term, second_term = tl.zeros_like(g), tl.zeros_like(g)
    if RULE == SQUARES:
        first_term = g * g
    elif RULE == SGD:
        lr = tl.load(c + 2)
        w = w - g * lr
    elif RULE == SGD_MOMENTUM:
        lr, beta, gain = tl.load(c + 2), tl.load(c + 3), tl.load(c + 4)
        of_g, of_m = tl.load(c + 5), tl.load(c + 6)
        a = a * beta + g * tl.where(tl.load(own + 3) != 0, 1.0, gain)
        w = w - (g * of_g + a * of_m) * lr
    elif RULE == LION:
        keep, lr, beta1 = tl.load(c + 2), tl.load(c + 3), tl.load(c + 4)
        gain1, beta2, gain2 = tl.load(c + 5), tl.load(c + 6), tl.load(c + 7)
        blend = a * beta1 + g * gain1
        w = w * keep - (tl.where(blend > 0, 1.0, tl.where(blend < 0, -1.0, 0.0)) + blend * 0) * lr
        a = a * beta2 + g * gain2
    elif RULE == ADAMW:
        keep, lr, scale = tl.load(c + 2), tl.load(c + 3), third * tl.load(c + 4)
        beta2, eps, limit = tl.load(c + 6), tl.load(c + 7), tl.load(c + 8)
        last_eps = tl.maximum(eps * tl.load(own + 2), LEAST_EPS)
        a = tl.fma(a, tl.fma(b, scale, scale * last_eps), g)
        b = tl.sqrt(tl.fma(g, g, b * beta2 * b))
        a = a / (b + tl.maximum(eps * tl.load(own + 1), LEAST_EPS))
        w = tl.fma(a, -(lr * tl.load(own)), w * keep)
        a = tl.clamp(a, -limit, limit)
    elif RULE == PRODIGY_ESTIMATE:
        beta3, gain3 = tl.load(c + 2), tl.load(c + 3)
        a = a * beta3 + g * gain3
        first_term, second_term = g * (b - w), tl.abs(a)
    elif RULE == SCHEDULE_FREE:
        decay, lr, beta2 = tl.load(c + 2), tl.load(c + 3), tl.load(c + 4)
        gain2, eps, unbias = tl.load(c + 5), tl.load(c + 6), tl.load(c + 7)
        towards_z, along_g = tl.load(c + 8), tl.load(c + 9)
        a = a * beta2 + g * gain2 * g
        g = g / (tl.sqrt(a * unbias) + eps) + w * decay
        w = w + (b - w) * towards_z + g * along_g
        b = b - g * lr
    elif RULE == MUON_MOMENTUM:
        beta, gain, of_g = tl.load(c + 2), tl.load(c + 3), tl.load(c + 4)
        of_m = tl.load(c + 5)
        a = a * beta + g * gain
        w = g * of_g + a * of_m
    elif RULE == MUON_APPLY:
        keep, lr, keep_growing = tl.load(c + 2), tl.load(c + 3), tl.load(c + 4)
        w = w * tl.where(g * w < 0, keep_growing, keep) - g * lr
    else:  # Prodigy's second pass, and D-Adaptation.
        decay, lr, beta2 = tl.load(c + 2), tl.load(c + 3), tl.load(c + 4)
        gain2, eps, beta1 = tl.load(c + 5), tl.load(c + 6), tl.load(c + 7)
        gain1, beta3, gain3 = tl.load(c + 8), tl.load(c + 9), tl.load(c + 10)
        if RULE == DADAPT_ADAM:
            first_term = g * (third / (tl.sqrt(a) + eps))
            third = third * beta3 + g * gain3
            second_term = tl.abs(third)
        a = a * beta2 + g * gain2 * g
        b = g * gain1 if RULE == PRODIGY_RMS else b * beta1 + g * gain1
        w = w - w * decay - b / (tl.sqrt(a) + eps) * lr
    return w, a, b, third, first_term, second_term
