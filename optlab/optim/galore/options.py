"""The options of the GaLore family, and the values that each accepts."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

from torch import Tensor

PROJ_TYPES = ("std", "reverse_std", "right", "left", "full")
SVD_METHODS = ("exact", "randomized")

PROJECTION_DEFAULTS: dict[str, Any] = {
    "rank": None,
    "update_proj_gap": 200,
    "scale": 1.0,
    "proj_type": "std",
    "svd": "exact",
    "seed": 0,
    "int8_weights": False,
    "stochastic_round": True,
}
Q_GALORE_DEFAULTS: dict[str, Any] = {
    "proj_quant": True,
    "proj_bits": 4,
    "proj_group_size": 256,
    "cos_threshold": 0.4,
    "gamma_proj": 2.0,
    "queue_size": 5,
}

Validator = tuple[Callable[[Any], bool], str]


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and math.isfinite(value)
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def optional(rule: Validator) -> Validator:
    return (lambda value: value is None or rule[0](value)), f"{rule[1]}, or None"


def pair(rule: Validator) -> Validator:
    return (
        lambda value: (
            isinstance(value, tuple | list) and len(value) == 2 and all(map(rule[0], value))
        ),
        f"a pair, each {rule[1]}",
    )


def _one_of(choices: tuple[str, ...]) -> Validator:
    return (lambda value: value in choices), "one of " + ", ".join(choices)


_FLAG: Validator = (lambda value: isinstance(value, bool), "True or False")
_COUNT: Validator = (
    lambda value: _is_integer(value) and value >= 1,
    "a whole number of at least 1",
)
_POSITIVE: Validator = (lambda value: _is_number(value) and value > 0, "a number above 0")
_BETA: Validator = (
    lambda value: _is_number(value) and 0 <= value < 1,
    "a number from 0 to below 1",
)
NON_NEGATIVE: Validator = (lambda value: _is_number(value) and value >= 0, "a number of at least 0")

RULES: dict[str, Validator] = {
    "lr": NON_NEGATIVE,
    "betas": pair(_BETA),
    "eps": NON_NEGATIVE,
    "weight_decay": NON_NEGATIVE,
    "correct_bias": _FLAG,
    "clip_threshold": _POSITIVE,
    "decay_rate": (lambda value: _is_number(value) and value < 0, "a number below 0"),
    "beta1": optional(_BETA),
    "scale_parameter": _FLAG,
    "relative_step": optional(_FLAG),
    "warmup_init": _FLAG,
    "min_8bit_size": (lambda value: _is_integer(value) and value >= 0, "a whole number from 0"),
    "is_paged": _FLAG,
    "project": _FLAG,
    "rank": (lambda value: value in (None, "auto") or _COUNT[0](value), f'{_COUNT[1]}, or "auto"'),
    "update_proj_gap": _COUNT,
    "scale": _POSITIVE,
    "proj_type": _one_of(PROJ_TYPES),
    "svd": _one_of(SVD_METHODS),
    "seed": (_is_integer, "a whole number"),
    "int8_weights": _FLAG,
    "weight_group_size": _COUNT,
    "stochastic_round": _FLAG,
    "proj_quant": _FLAG,
    "proj_bits": (lambda value: _is_integer(value) and value in (2, 4, 8), "2, 4 or 8"),
    "proj_group_size": _COUNT,
    "cos_threshold": (lambda value: _is_number(value) and -1 <= value <= 1, "from -1 to 1"),
    "gamma_proj": (lambda value: _is_number(value) and value >= 1, "a number of at least 1"),
    "queue_size": _COUNT,
}


def check_options(options: Mapping[str, Any], rules: Mapping[str, Validator] = RULES) -> None:
    """Raise for the first bad value. Keys without a rule belong to schedulers and wrappers."""
    for name, value in options.items():
        if name in rules and not rules[name][0](value):
            raise ValueError(f"{name} must be {rules[name][1]}, not {value!r}")
