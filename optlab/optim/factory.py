"""Any optimizer of the catalog, by name."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from optlab.nn.roles import find_head
from optlab.optim.groups import ParamGroup, Params, split_by_decay
from optlab.optim.muon import muon_groups
from optlab.targets import load_target

if TYPE_CHECKING:
    from optlab.catalog import OptimizerTechnique


def create(name: str, model_or_params: nn.Module | Params, **options: Any) -> Optimizer:
    """Build the optimizer that a suite would, with the same defaults.

    A model or a list of tensors is grouped so that biases and norms take no weight decay. Groups
    are used as they are. A schedule-free optimizer comes back ready to train.

    >>> optimizer = create("adamw", nn.Linear(4, 2), weight_decay=0.1)
    >>> [group["weight_decay"] for group in optimizer.param_groups]
    [0.1, 0.0]
    """
    given = set(options)
    entry, options = _resolve(name, options)
    if isinstance(model_or_params, nn.Module):
        groups = group_model(entry, model_or_params, options)
        _warn_of_unknown_head(entry, model_or_params)
        return construct(entry, groups, options)
    if needing_model := given.intersection(entry.grouping_options):
        raise ValueError(
            f"{min(needing_model)} needs the model, not its parameters. Pass the model, or pass "
            "the option to param_groups() alone."
        )
    if isinstance(model_or_params, Tensor):
        raise TypeError(
            "model_or_params must be a model or an iterable of parameters, not a tensor"
        )
    items: list[Any] = list(model_or_params)
    if items and not isinstance(items[0], dict):
        items = split_by_decay(item[1] if isinstance(item, tuple) else item for item in items)
        _warn_of_unknown_head(entry, None)
    return construct(entry, items, options)


def param_groups(name: str, model: nn.Module, **options: Any) -> list[ParamGroup]:
    """The groups that `create` would make of a model, for a wrapper such as MasterWeights."""
    entry, options = _resolve(name, options)
    groups = group_model(entry, model, options)
    _warn_of_unknown_head(entry, model)
    return groups


def _warn_of_unknown_head(entry: OptimizerTechnique, model: nn.Module | None) -> None:
    if load_target(entry.grouping) is not muon_groups:
        return
    if model is None:
        text = (
            "cannot tell embeddings and the output layer from hidden matrices without the model, "
            "so Muon updates them too. Pass the model."
        )
    elif find_head(model) is None:
        text = "recognised no output layer, so Muon may update it too. Name that module head."
    else:
        return
    warnings.warn(f"{entry.name} {text}", stacklevel=3)


def group_model(
    entry: OptimizerTechnique, model: nn.Module, options: Mapping[str, Any]
) -> list[ParamGroup]:
    return load_target(entry.grouping)(model, **options)


def construct(entry: OptimizerTechnique, groups: Any, options: Mapping[str, Any]) -> Optimizer:
    arguments = {
        # Suites have lists where optimizers expect tuples.
        key: tuple(value) if isinstance(value, list) else value
        for key, value in options.items()
        if key not in entry.grouping_options
    }
    optimizer = load_target(entry.factory)(groups, **arguments)
    if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
        optimizer.train()
    return optimizer


def _resolve(name: str, given: dict[str, Any]) -> tuple[OptimizerTechnique, dict[str, Any]]:
    from optlab import catalog

    entry = catalog.find("optimizer", name)
    assert isinstance(entry, catalog.OptimizerTechnique)
    return entry, entry.checked(given, unread=(Tensor,)) | dict(entry.fixed)
