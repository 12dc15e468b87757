"""Applying `param_groups`: splitting an optimizer's own groups by role or name pattern."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn

from optlab.catalog import OptimizerTechnique
from optlab.catalog.param_groups import ROLES, GroupError, Rules, group_option
from optlab.catalog.traits import Trait
from optlab.errors import suggest
from optlab.nn.patterns import matches
from optlab.nn.roles import find_roles, written_name
from optlab.optim.galore.options import PROJECTION_DEFAULTS, Q_GALORE_DEFAULTS
from optlab.optim.groups import ParamGroup
from optlab.optim.regrouping import EARLIER_GROUPS

Members = dict[str, dict[str, nn.Parameter]]
"""The parameters that each role or pattern took, by name."""

_MUON_ALONE = {"momentum", "nesterov", "ns_steps", "adjust_lr_fn", "beta2"}
_MUON_ALONE |= {"normalize_rows", "coefficients", "cautious_decay", "ns_dtype", "workspace_bytes"}
_IGNORED = (
    ("use_muon", False, _MUON_ALONE, "under AdamW"),
    ("use_muon", True, {"betas", "eps"}, "under Muon"),
    ("project", False, {*PROJECTION_DEFAULTS, *Q_GALORE_DEFAULTS}, "not projected"),
)
"""The options that a group does not read if it has a certain key and value, and why."""


def find_members(model: nn.Module, rules: Rules) -> Members:
    """Give each trainable parameter to the first rule that matches it under any of its names."""
    if not rules:
        return {}
    names = defaultdict(list)
    for name, param in model.named_parameters(remove_duplicate=False):
        names[param].append(written_name(name))
    roles = find_roles(model)
    members: Members = {}
    taken: set[nn.Parameter] = set()
    for selector in rules:
        if selector in ROLES:
            found = roles[selector]
        else:
            found = [p for p, own in names.items() if any(matches(x, [selector]) for x in own)]
        if not any(param.requires_grad for param in found):
            first = [own[0] for param, own in names.items() if param.requires_grad]
            raise GroupError((selector,), _why_empty(selector, bool(found), first))
        members[selector] = {names[p][0]: p for p in found if p.requires_grad and p not in taken}
        taken.update(found)
    return members


def _why_empty(selector: str, frozen: bool, names: list[str]) -> str:
    cause = "matches only frozen parameters" if frozen else "matches no parameter of this model"
    hint = suggest(selector, ROLES)
    hint = f" {hint}" if selector not in ROLES and hint.startswith("Did you") else ""
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return f"{cause}.{hint} It trains {', '.join(names[:8])}{more}."


def split_groups(
    entry: OptimizerTechnique,
    groups: list[ParamGroup],
    members: Members,
    rules: Rules,
    options: Mapping[str, Any],
) -> list[ParamGroup]:
    """Split each group by what the rules change in it.

    A rule that changes nothing splits nothing. Parameters then keep their positions, on which
    the random streams of rounding and the order of sums depend.
    """
    selectors = {id(p): selector for selector, own in members.items() for p in own.values()}
    ignored: dict[tuple[str, str], list[str | None]] = defaultdict(list)
    split = []
    for group in groups:
        parts: list[tuple[dict[str, Any], list[Any]]] = [({}, [])]
        for param in group["params"]:
            changes = {}
            if (selector := selectors.get(id(param))) is not None:
                changes = _changes(entry, group, selector, rules[selector], options)
                for name in rules[selector]:
                    ignored[selector, name].append(_why_ignored(group, name))
            if changes not in (each for each, _ in parts):
                parts.append((changes, []))
            next(params for each, params in parts if each == changes).append(param)
        split += [group | changes | {"params": params} for changes, params in parts if params]
    for key, reasons in ignored.items():
        if all(reasons):
            raise GroupError(key, f"would do nothing, since these parameters are {reasons[0]}")
    if len(split) > len(groups):  # It lists parameters by their positions.
        split = [{key: x for key, x in group.items() if key != EARLIER_GROUPS} for group in split]
    return split


def _why_ignored(group: ParamGroup, name: str) -> str | None:
    found = (
        why for key, value, names, why in _IGNORED if group.get(key) is value and name in names
    )
    return next(found, None)


def _changes(
    entry: OptimizerTechnique,
    group: ParamGroup,
    selector: str,
    rule: Mapping[str, Any],
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """The keys in which a rule's part of a group differs from that group."""
    present = {**options, **group}
    if group.get("use_muon") is False and options.get("adamw_lr"):
        present["lr"] = options["adamw_lr"]
    changes = {name: value for name, value in rule.items() if not _why_ignored(group, name)}
    scale = changes.pop("lr_scale", 1)
    if not scale and Trait.LEARNING_RATE_FREE in entry.traits:
        # These decay by the step size that they find, whatever the group's lr.
        changes |= {"lr": 0.0} | (
            {"weight_decay": 0.0} if group_option(entry, "weight_decay") else {}
        )
    elif scale != 1 and entry.lr_scale_key:
        changes[entry.lr_scale_key] = scale
    elif scale != 1 and present.get("lr") is None:
        raise GroupError((selector, "lr_scale"), f"has no lr to scale. Give {entry.name} an lr.")
    elif scale != 1:
        changes["lr"] = present["lr"] * scale
    return {
        name: as_argument(value)
        for name, value in changes.items()
        if name not in present or as_argument(value) != as_argument(present[name])
    }


def as_argument(value: Any) -> Any:
    """Suites have lists where optimizers expect tuples."""
    return tuple(value) if isinstance(value, list) else value
