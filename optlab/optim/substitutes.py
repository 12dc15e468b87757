"""The 8-bit and D-Adaptation replacements that `inject` uses for torch's optimizers."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch.optim import Optimizer

from optlab.optim.groups import ParamGroup

# They choose among torch's implementations of one algorithm.
_IMPLEMENTATION = ("foreach", "fused")
# D-Adaptation multiplies the step size that it finds by lr. Adam's or SGD's lr stalls it.
_SENSIBLE_MULTIPLIERS = (0.25, 4.0)


@dataclass(frozen=True)
class Substitute:
    target: str
    options: tuple[str, ...]
    """The options of torch's optimizer that it honours under the same name."""
    fixed: Mapping[str, Any] = field(default_factory=dict)


_ADAM = ("lr", "betas", "eps", "weight_decay")
_SGD = ("lr", "momentum", "weight_decay")
_ADAGRAD = ("lr", "eps", "weight_decay")

FAMILIES: dict[str, dict[type[Optimizer], Substitute]] = {
    "8bit": {
        torch.optim.Adam: Substitute("bitsandbytes.optim:Adam8bit", _ADAM),
        torch.optim.AdamW: Substitute("bitsandbytes.optim:AdamW8bit", _ADAM),
        # It accepts nesterov and dampening, and ignores both.
        torch.optim.SGD: Substitute("bitsandbytes.optim:SGD8bit", _SGD),
        torch.optim.Adagrad: Substitute("bitsandbytes.optim:Adagrad8bit", _ADAGRAD),
    },
    "dadapt": {
        torch.optim.Adam: Substitute("dadaptation:DAdaptAdam", _ADAM),
        torch.optim.AdamW: Substitute("dadaptation:DAdaptAdam", _ADAM, {"decouple": True}),
        torch.optim.SGD: Substitute("dadaptation:DAdaptSGD", _SGD),
        torch.optim.Adagrad: Substitute("dadaptation:DAdaptAdaGrad", _ADAGRAD),
    },
}


def initialize_as_substitute(
    optimizer: Optimizer, family: str, call: inspect.BoundArguments
) -> bool:
    """Turn a torch optimizer that is not yet initialised into its substitute.

    Returns False, leaving initialisation to the caller, if the original should be kept.
    """
    stock: Any = type(optimizer)
    substitute = FAMILIES[family][torch.optim.AdamW if _decoupled(call) else stock]
    module, _, name = substitute.target.partition(":")
    defaults = {key: each.default for key, each in call.signature.parameters.items()}
    given = {key: value for key, value in call.arguments.items() if key not in ("self", "params")}
    params = call.arguments["params"]
    if not isinstance(params, torch.Tensor):
        params = call.arguments["params"] = list(params)
    groups = [entry for entry in params if isinstance(entry, dict)]
    settings = [{**defaults, **given, **group} for group in groups or [{}]]

    ignored = {"self", "params", "decoupled_weight_decay", *_IMPLEMENTATION, *substitute.options}
    for key in sorted(defaults.keys() - ignored):
        if any(each[key] != defaults[key] for each in settings):
            raise ValueError(
                f"{name} has no {key}, so optlab.inject cannot put it in place of this "
                f"{stock.__name__}. Drop {key}, or build this optimizer outside the context."
            )
    options = {key: given[key] for key in substitute.options if key in given}
    options.setdefault("weight_decay", defaults["weight_decay"])
    if family == "dadapt":
        _check_multipliers(
            name, [group.get("lr", given.get("lr", 1.0)) for group in groups or [{}]]
        )
    else:
        options.setdefault("lr", defaults["lr"])
        if stock is torch.optim.SGD and not _prepare_sgd(options, groups, settings):
            return False
        if stock is torch.optim.Adam and not _decoupled(call):
            _check_decay(name, settings)
    if "lr" in options:
        options["lr"] = float(options["lr"])
    optimizer.__class__ = _subclass_of_both(getattr(import_module(module), name), stock)
    optimizer.__init__(params, **options, **substitute.fixed)  # type: ignore[misc]
    return True


def _decoupled(call: inspect.BoundArguments) -> bool:
    return bool(call.arguments.get("decoupled_weight_decay"))


def _prepare_sgd(
    options: dict[str, Any], groups: list[ParamGroup], settings: list[ParamGroup]
) -> bool:
    momentum = max(each["momentum"] for each in settings)
    if not momentum:
        _warn("SGD without momentum has no state to keep in 8 bits, so it stays torch's SGD.")
        return False
    options["momentum"] = options.get("momentum") or momentum
    for group, each in zip(groups, settings, strict=False):
        group["betas"] = (each["momentum"], 0.0)  # Where the library looks for a group's momentum.
    return True


def _check_decay(name: str, settings: list[ParamGroup]) -> None:
    if any(each["weight_decay"] for each in settings):
        _warn(
            f"{name} decouples weight_decay, as AdamW does; torch's Adam adds it to the gradient."
        )


def _check_multipliers(name: str, rates: list[float]) -> None:
    used = {float(rate) for rate in rates} - {0.0}
    low, high = _SENSIBLE_MULTIPLIERS
    if odd := [rate for rate in sorted(used) if not low <= rate <= high]:
        effect = "stall" if odd[0] < low else "diverge"
        _warn(
            f"lr={odd[0]:g} makes no sense for {name}: it finds the step size itself and "
            f"multiplies it by lr, so training is likely to {effect}. Use lr=1."
        )
    if len(used) > 1:
        raise ValueError(f"{name} takes one lr for all groups (or 0), not {sorted(used)}")


def _warn(message: str) -> None:
    # The stacklevel skips this module and the patched constructor, to point at the caller.
    warnings.warn(f"optlab.inject: {message}", stacklevel=6)


@cache
def _subclass_of_both(substitute: type[Optimizer], stock: type[Optimizer]) -> type[Optimizer]:
    """A subclass of the substitute for which `isinstance(optimizer, stock)` stays true."""

    def reduce(self: Optimizer, protocol: int) -> tuple[Any, ...]:
        return object.__new__, (substitute,), self.__getstate__()

    # It hides the stock class's own methods, which the substitute would reach through super().
    inherited = {
        name: vars(Optimizer)[name]
        for base in stock.__mro__[: stock.__mro__.index(Optimizer)]
        for name in vars(base)
        if inspect.isfunction(vars(Optimizer).get(name))
    }
    stock_base = type(stock.__name__, (stock,), inherited)
    members = {"__module__": substitute.__module__, "__reduce_ex__": reduce}
    return type(substitute.__name__, (substitute, stock_base), members)
