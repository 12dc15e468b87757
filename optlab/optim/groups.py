"""Parameter groups: which parameters take weight decay."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from optlab.nn.roles import bias_and_norm_ids

ParamGroup = dict[str, Any]
Params = Iterable[Tensor] | Iterable[ParamGroup] | Iterable[tuple[str, Tensor]]


def split_by_decay(params: Iterable[Tensor], model: nn.Module | None = None) -> list[ParamGroup]:
    """Group trainable parameters so that biases and norms take no weight decay.

    Without the model, only the shape can tell: vectors and scalars take none.
    """
    exempt = set() if model is None else bias_and_norm_ids(model)
    decay: ParamGroup = {"params": []}
    no_decay: ParamGroup = {"params": [], "weight_decay": 0.0}
    for param in params:
        if param.requires_grad:
            (no_decay if param.ndim < 2 or id(param) in exempt else decay)["params"].append(param)
    return [group for group in (decay, no_decay) if group["params"]]


def decay_groups(model: nn.Module, **_options: Any) -> list[ParamGroup]:
    """A model's trainable parameters, with no weight decay on biases and norms."""
    return split_by_decay(model.parameters(), model)
