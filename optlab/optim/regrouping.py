"""Loading Muon states from releases that recognised fewer output layers and embeddings.

A state lists its parameters by position, so it fits only the groups that it was saved from. Where
the earlier rule groups a model differently, the first group carries that layout, and an optimizer
that is given such a state goes back to it. The run then continues exactly as it began.
"""

import warnings
from typing import Any

from torch import nn
from torch.optim import Optimizer

from optlab.optim.groups import ParamGroup, split_by_decay

EARLIER_GROUPS = "earlier_groups"
"""For each earlier group, the positions of its parameters among those of the present groups."""


def record_earlier_groups(model: nn.Module, groups: list[ParamGroup]) -> None:
    positions = {id(p): index for index, p in enumerate(p for g in groups for p in g["params"])}
    earlier = [[positions[id(param)] for param in group] for group in _earlier_groups(model)]
    if earlier != [[positions[id(param)] for param in group["params"]] for group in groups]:
        groups[0][EARLIER_GROUPS] = earlier


def _earlier_groups(model: nn.Module) -> list[list[nn.Parameter]]:
    """Stored states depend on this rule, so it must not follow `optlab.nn.roles`."""
    declared = getattr(model, "get_output_embeddings", lambda: None)()
    linears = [module for module in model.modules() if hasattr(module, "out_features")]
    outer = set()
    for name, module in model.named_modules():
        own = name.rpartition(".")[2]
        named = own in ("head", "lm_head", "classifier", "score")
        last = own in ("fc", "output") and len(linears) > 1 and module is linears[-1]
        if (
            named
            or last
            or module is declared
            or isinstance(module, nn.Embedding | nn.EmbeddingBag)
        ):
            outer |= {id(param) for param in module.parameters(recurse=False)}
    muon, decayed, undecayed = [], [], []
    for group in split_by_decay(model.parameters(), model):
        for param in group["params"]:
            if "weight_decay" in group:
                undecayed.append(param)
            elif param.ndim == 2 and id(param) not in outer:
                muon.append(param)
            else:
                decayed.append(param)
    return [group for group in (muon, decayed, undecayed) if group]


def accept_earlier_groups(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """`adopt_saved_groups` as a pre-hook of `load_state_dict`."""
    adopt_saved_groups(optimizer, state_dict)


def adopt_saved_groups(optimizer: Optimizer, state_dict: dict[str, Any]) -> bool:
    """Go back to the earlier groups if the state was saved from them. Returns whether it was."""
    groups, saved = optimizer.param_groups, state_dict.get("param_groups", [])
    earlier = groups[0].get(EARLIER_GROUPS)
    if earlier is None or any(EARLIER_GROUPS in group for group in saved):
        return False
    params = [param for group in groups for param in group["params"]]
    added = iter(range(sum(map(len, earlier)), len(params)))  # by the user, behind the model's
    layout = earlier + [
        [index for _, index in zip(group["params"], added, strict=False)]
        for group in saved[len(earlier) :]
    ]
    sizes = [len(group["params"]) for group in saved]
    if sizes != list(map(len, layout)) or sum(sizes) != len(params):
        return False  # The loader says what does not fit.
    kinds = {group["use_muon"]: group for group in reversed(groups)}
    options = [dict(kinds.get(group.get("use_muon"), groups[0])) for group in saved]
    for each in options:
        for key in ("params", "param_names", EARLIER_GROUPS):
            each.pop(key, None)
    regroup(optimizer, layout, options)
    warnings.warn(
        "This state comes from an optlab that chose other layers for Muon, and continues with "
        "those groups. Build any lr scheduler after loading it.",
        stacklevel=2,
    )
    return True


def regroup(optimizer: Optimizer, layout: list[list[int]], options: list[ParamGroup]) -> None:
    """Replace the groups. `layout` gives each one's parameters by their present positions."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    optimizer.param_groups = [
        each | {"params": [params[index] for index in indices]}
        for indices, each in zip(layout, options, strict=True)
    ]
    if relink := getattr(optimizer, "_follow_regrouping", None):
        relink(layout, options)
