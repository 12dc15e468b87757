"""The `param_groups` option of every optimizer: options for the parameters of a role or pattern."""

from collections.abc import Mapping
from typing import Any

from optlab.catalog.option import Option, Options
from optlab.catalog.technique import OptimizerTechnique
from optlab.catalog.traits import Trait
from optlab.errors import InputError, suggest

PARAM_GROUPS = "param_groups"
ROLES = ("embeddings", "head", "matrices", "vectors")
LR_SCALE = Option("float", 1.0, "multiplies the group's lr")

Rules = dict[str, dict[str, Any]]
"""Options by role or pattern. The order matters, since the first match wins."""


class GroupError(InputError):
    """A fault in `param_groups`, with the keys that lead to it."""

    def __init__(self, key: tuple[str, ...], cause: str) -> None:
        super().__init__(f"{'.'.join(map(str, (PARAM_GROUPS, *key)))}: {cause}")
        self.key, self.cause = key, cause


def is_rules(value: Any) -> bool:
    """Whether a value has the form of `param_groups`."""
    return isinstance(value, Mapping) and all(isinstance(x, Mapping) for x in value.values())


def group_option(entry: OptimizerTechnique, name: str) -> Option | None:
    """An option that one group can set, or None."""
    if name == "lr_scale":
        return LR_SCALE
    if name in (*entry.shared_options, *entry.grouping_options):
        return None
    if name == "lr" and Trait.LEARNING_RATE_FREE in entry.traits:
        return None
    return entry.options.get(name, Option("any") if entry.open_options else None)


def scales_lr(entry: OptimizerTechnique) -> bool:
    """Whether groups can have any `lr_scale`. An optimizer that finds its lr finds only one."""
    one_lr = Trait.LEARNING_RATE_FREE in entry.traits or "lr" in entry.shared_options
    return entry.lr_scale_key is not None or not one_lr


def read_rules(entry: OptimizerTechnique, given: Any, options: Options) -> Rules:
    """Check `param_groups` against an optimizer and its other options. Raises GroupError."""
    if not isinstance(given, Mapping):
        cause = "must map roles or name patterns to options, as in {embeddings: {lr_scale: 10}}"
        raise GroupError((), cause)
    rules: Rules = {}
    for selector, values in given.items():
        if not isinstance(selector, str) or not selector.strip():
            raise GroupError((selector,), f"needs a pattern or one of {', '.join(ROLES)}")
        if not isinstance(values, Mapping):
            cause = f"must be a mapping of options, such as {{lr_scale: 10}}, not {values!r}"
            raise GroupError((selector,), cause)
        rule = rules[selector] = {}
        for name, value in values.items():
            try:
                rule[name] = _read(entry, name, value)
            except ValueError as error:
                raise GroupError((selector, name), str(error)) from None
        if {"lr", "lr_scale"} <= rule.keys():
            raise GroupError((selector,), "sets both lr and lr_scale. Drop either.")
        if fault := entry.validate({**options, **rule}):
            raise GroupError((selector,), fault)
    return rules


def _read(entry: OptimizerTechnique, name: str, value: Any) -> Any:
    option = group_option(entry, name)
    if option is None and name in entry.options:
        raise ValueError(f"{entry.name} has one {name} for all parameters, so no group can set it")
    if option is None:
        known = [each for each in ("lr_scale", *entry.options) if group_option(entry, each)]
        raise ValueError(f"unknown key. {suggest(str(name), known)}")
    if value is None and option.kind != "any":
        raise ValueError("needs a value")
    value = option.read(value)
    if name == "lr_scale" and value != 1 and not scales_lr(entry):
        if "lr" in entry.shared_options:
            raise ValueError(f"{entry.name} has one lr for all parameters. Leave lr_scale out.")
        if value:
            raise ValueError(
                f"{entry.name} finds one step size for all parameters, so lr_scale must be 1, or "
                "0 to freeze them. dadapt-adamw can scale it by group."
            )
    return value


def flat_options(options: Options) -> dict[str, Any]:
    """The options, with those of groups under names such as `embeddings.lr_scale`."""
    rules = options.get(PARAM_GROUPS)
    if not is_rules(rules):
        return dict(options)
    assert rules is not None
    own = {name: value for name, value in options.items() if name != PARAM_GROUPS}
    return own | {f"{each}.{name}": x for each, rule in rules.items() for name, x in rule.items()}


def merged_options(options: Options, changes: Options) -> dict[str, Any]:
    """The options with changes that are named as in `flat_options`. A new group goes last."""
    merged = dict(options)
    for name, value in changes.items():
        selector, _, option = name.rpartition(".")
        if not selector or name in options:
            merged[name] = value
        else:
            rules = merged.get(PARAM_GROUPS, {})
            merged[PARAM_GROUPS] = rules | {selector: rules.get(selector, {}) | {option: value}}
    return merged


def rule_order(options: Options) -> list[list[str]]:
    """What an id must add to the options, whose keys it sorts. Empty without several groups."""
    rules = options.get(PARAM_GROUPS, {})
    return [list(rules)] if is_rules(rules) and len(rules) > 1 else []
