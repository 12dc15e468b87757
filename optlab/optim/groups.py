"""Parameter groups: which parameters take weight decay."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

ParamGroup = dict[str, Any]
Params = Iterable[Tensor] | Iterable[ParamGroup] | Iterable[tuple[str, Tensor]]


def is_norm(module: nn.Module) -> bool:
    """Whether a module is a normalisation layer. Libraries define their own, so ask the name."""
    name = type(module).__name__.lower()
    named = "norm" in name and "parametrized" not in name
    return named and not module._modules and not hasattr(module, "in_features")


def split_by_decay(params: Iterable[Tensor], model: nn.Module | None = None) -> list[ParamGroup]:
    """ParamGroup trainable parameters so that biases and norms take no weight decay.

    Without the model, only the shape can tell: vectors and scalars take none.
    """
    exempt = {
        id(param)
        for module in (model.modules() if model is not None else ())
        for name, param in module.named_parameters(recurse=False)
        if is_norm(module) or name == "bias"
    }
    decay: ParamGroup = {"params": []}
    no_decay: ParamGroup = {"params": [], "weight_decay": 0.0}
    for param in params:
        if param.requires_grad:
            (no_decay if param.ndim < 2 or id(param) in exempt else decay)["params"].append(param)
    return [group for group in (decay, no_decay) if group["params"]]


def decay_groups(model: nn.Module, **_options: Any) -> list[ParamGroup]:
    """A model's trainable parameters, with no weight decay on biases and norms."""
    return split_by_decay(model.parameters(), model)
