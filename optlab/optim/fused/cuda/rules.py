# mypy: ignore-errors
"""The update rules, operation for operation as in `../rules.py`, which names the coefficients."""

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
    Loads that a rule does not use are compiled away.
    """
    c2, c3, c4, c5 = tl.load(c + 2), tl.load(c + 3), tl.load(c + 4), tl.load(c + 5)
    c6, c7, c8, c9 = tl.load(c + 6), tl.load(c + 7), tl.load(c + 8), tl.load(c + 9)
    g = g * tl.load(c)
    if COUPLED:
        g = g + w * tl.load(c + 1)
    first_term, second_term = tl.zeros_like(g), tl.zeros_like(g)
    if RULE == SQUARES:
        first_term = g * g
    elif RULE == SGD:
        w = w - g * c2
    elif RULE == SGD_MOMENTUM:
        a = a * c3 + g * tl.where(tl.load(own + 3) != 0, 1.0, c4)
        w = w - (g * c5 + a * c6) * c2
    elif RULE == LION:
        blend = a * c4 + g * c5
        w = w * c2 - (tl.where(blend > 0, 1.0, tl.where(blend < 0, -1.0, 0.0)) + blend * 0) * c3
        a = a * c6 + g * c7
    elif RULE == ADAMW:
        a = a * (b + tl.maximum(c8 * tl.load(own + 2), LEAST_EPS)) * c4 + g * c5
        b = tl.sqrt(b * b * c6 + g * c7 * g)
        a = a / (b + tl.maximum(c8 * tl.load(own + 1), LEAST_EPS))
        w = w * c2 - a * (c3 * tl.load(own))
        a = tl.clamp(a, -c9, c9)
    elif RULE == PRODIGY_ESTIMATE:
        a = a * c2 + g * c3
        first_term, second_term = g * (b - w), tl.abs(a)
    elif RULE == SCHEDULE_FREE:
        a = a * c4 + g * c5 * g
        g = g / (tl.sqrt(a * c7) + c6) + w * c2
        w = w + (b - w) * c8 + g * c9
        b = b - g * c3
    elif RULE == MUON_MOMENTUM:
        a = a * c2 + g * c3
        w = g * c4 + a * c5
    elif RULE == MUON_APPLY:
        w = w * tl.where(g * w < 0, c4, c2) - g * c3
    else:  # Prodigy's second pass, and D-Adaptation.
        if RULE == DADAPT_ADAM:
            first_term = g * (third / (tl.sqrt(a) + c6))
            third = third * c9 + g * tl.load(c + 10)
            second_term = tl.abs(third)
        a = a * c4 + g * c5 * g
        b = g * c8 if RULE == PRODIGY_RMS else b * c7 + g * c8
        w = w - w * c2 - b / (tl.sqrt(a) + c6) * c3
    return w, a, b, third, first_term, second_term
