"""Any optimizer of the catalog, by name."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor, nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from optlab import catalog
from optlab.catalog import OptimizerTechnique
from optlab.catalog.host import Host
from optlab.catalog.option import canonical
from optlab.catalog.param_groups import PARAM_GROUPS, GroupError, Rules, is_rules, read_rules
from optlab.errors import suggest
from optlab.nn.roles import written_name
from optlab.optim.fused import CompactMuon
from optlab.optim.group_rules import as_argument, find_members, split_groups
from optlab.optim.groups import ParamGroup, Params, split_by_decay
from optlab.optim.limited import build_limited
from optlab.optim.matrices import compact_muon_groups, warn_of_unknown_head
from optlab.optim.muon import muon_groups
from optlab.optim.schedules import is_schedule_free
from optlab.targets import load_target

_PLAIN_TYPE = re.compile(r"\b(str|int|float|bool|dict|list|Path|Literal)\b")


def create(name: str, model_or_params: nn.Module | Params, **options: Any) -> Optimizer:
    """Build the optimizer that a suite would, with the same defaults.

    A model or a list of tensors is grouped so that biases and norms take no weight decay. Groups
    are used as they are. A schedule-free optimizer comes back ready to train.

    `param_groups` gives options to the parameters of a role (embeddings, head, matrices, vectors)
    or of a name pattern. The first match wins, and `lr_scale` multiplies the lr.

    >>> optimizer = create("adamw", nn.Linear(4, 2), weight_decay=0.1)
    >>> [group["weight_decay"] for group in optimizer.param_groups]
    [0.1, 0.0]
    >>> optimizer = create("sgd", nn.Linear(4, 2), lr=0.5, param_groups={"bias": {"lr_scale": 4}})
    >>> [group["lr"] for group in optimizer.param_groups]
    [0.5, 2.0]
    """
    if isinstance(model_or_params, nn.Module):
        builder = Builder(name, model_or_params, **options)
        return builder(builder.param_groups())
    given = set(options)
    entry, options = _resolve(name, options)
    if isinstance(model_or_params, Tensor):
        raise TypeError(
            "model_or_params must be a model or an iterable of parameters, not a tensor"
        )
    items: list[Any] = list(model_or_params)
    rules, grouped = group_rules(entry, options), bool(items) and isinstance(items[0], dict)
    # The shape of a tensor tells whether it is one of the vectors.
    own = {PARAM_GROUPS} if rules and (grouped or list(rules) != ["vectors"]) else set()
    if needing_model := given & {*entry.grouping_options, *own}:
        raise ValueError(
            f"{min(needing_model)} needs the model, not its parameters. Pass the model, or pass "
            "the option to param_groups() alone."
        )
    if items and not grouped:
        params = [item[1] if isinstance(item, tuple) else item for item in items]
        items = split_by_decay(params)
        if rules:
            vectors = {str(at): param for at, param in enumerate(params) if param.ndim < 2}
            present = options | {"lr": base_lr(entry, options)}
            items = split_groups(entry, items, {"vectors": vectors}, rules, present)
        _warn_of_unknown_head(entry, None)
    return construct(entry, items, options)


def param_groups(name: str, model: nn.Module, **options: Any) -> list[ParamGroup]:
    """The groups that `create` would make of a model, for a wrapper such as MasterWeights."""
    return Builder(name, model, **options).param_groups()


class Builder:
    """`create` in two steps, for a wrapper: first `param_groups()`, and then a call.

    `name` may also be your own optimizer, as `package.module:Class` or `file.py:Class`.

    >>> from optlab.optim import MasterWeights
    >>> make = Builder("adamw", nn.Linear(4, 2).bfloat16(), lr=0.01)
    >>> optimizer = MasterWeights(make.param_groups(), make)
    """

    def __init__(self, name: str, model: nn.Module, /, **options: Any) -> None:
        self._model = model
        self._entry, self._options = _resolve(name, options)

    def param_groups(self) -> list[ParamGroup]:
        groups = group_model(self._entry, self._model, self._options)
        _warn_of_unknown_head(self._entry, self._model)
        rules = group_rules(self._entry, self._options)
        for selector, params in find_members(self._model, rules).items():
            if not params:
                warnings.warn(all_taken_note(selector), stacklevel=2)
        return groups

    def __call__(self, groups: Any) -> Optimizer:
        optimizer = construct(self._entry, groups, self._options, self._model)
        if isinstance(optimizer, CompactMuon) and isinstance(self._model, DistributedDataParallel):
            optimizer.process_group = self._model.process_group
        return optimizer


def all_taken_note(selector: str) -> str:
    return (
        f"The group {selector} does nothing: earlier groups took every parameter that it matches."
    )


def _warn_of_unknown_head(entry: OptimizerTechnique, model: nn.Module | None) -> None:
    if load_target(entry.grouping) in (muon_groups, compact_muon_groups):
        warn_of_unknown_head(entry.name, model, stacklevel=4)


def group_rules(entry: OptimizerTechnique, options: Mapping[str, Any]) -> Rules:
    """The checked `param_groups`; none if the optimizer has an argument of that name itself."""
    if options.get(PARAM_GROUPS) is None or _has_own_param_groups(entry, options):
        return {}
    return read_rules(entry, options[PARAM_GROUPS], options)


def base_lr(entry: OptimizerTechnique, options: Mapping[str, Any]) -> Any:
    """The lr of parameters that no group scales: the one given, or the signature's default."""
    if options.get("lr") is not None:
        return options["lr"]
    default = getattr(_signature(entry).get("lr"), "default", None)
    return default if isinstance(default, Real) else None


def group_model(
    entry: OptimizerTechnique, model: nn.Module, options: Mapping[str, Any], names: bool = True
) -> list[ParamGroup]:
    """The optimizer's own groups, split by `param_groups`. A user's optimizer also gets names."""
    own = {key: value for key, value in options.items() if key not in (PARAM_GROUPS, "model")}
    groups = load_target(entry.grouping)(model, **own)
    if rules := group_rules(entry, options):
        present = own | {"lr": base_lr(entry, options)}
        groups = split_groups(entry, groups, find_members(model, rules), rules, present)
    if names and entry.open_options:
        known = {id(param): written_name(name) for name, param in model.named_parameters()}
        for group in groups:
            if all(id(param) in known for param in group["params"]):
                group["param_names"] = [known[id(param)] for param in group["params"]]
    return groups


def construct(
    entry: OptimizerTechnique,
    groups: Any,
    options: Mapping[str, Any],
    model: nn.Module | None = None,
    notify: Callable[[str], None] = warnings.warn,
) -> Optimizer:
    """`notify` hears of it if a user's optimizer does not take the groups as they are."""
    withheld = {*entry.grouping_options, PARAM_GROUPS}
    if PARAM_GROUPS in options and _has_own_param_groups(entry, options):
        withheld.remove(PARAM_GROUPS)
    arguments = {key: as_argument(value) for key, value in options.items() if key not in withheld}
    rules, factory = group_rules(entry, options), load_target(entry.factory)
    asks_for_model = model is not None and "model" not in options and _asks_for_model(entry)
    leading = list(_signature(entry))[:2] if asks_for_model else []
    if leading[:1] == ["model"]:
        factory = partial(factory, model)
    elif asks_for_model:
        arguments["model"] = model
    if entry.open_options and isinstance(arguments.get("base_optimizer"), str):
        arguments["base_optimizer"] = _optimizer_class(arguments["base_optimizer"])
    if leading[:1] == ["model"] and leading[1:] != ["params"]:
        if rules:
            raise GroupError((), f"{entry.name} takes the model, and forms its own groups")
        optimizer = factory(**arguments)
    elif entry.open_options:
        make = partial(factory, **arguments)
        optimizer, change = build_limited(make, list(groups), model, may_merge=not rules)
        if change:
            notify(f"{entry.name} {change}")
    else:
        optimizer = factory(groups, **arguments)
    if entry.open_options:
        _check_group_options(entry, optimizer, rules)
    if is_schedule_free(optimizer):
        optimizer.train()
    return optimizer


def _optimizer_class(name: str) -> Any:
    """SAM and its kind take a class, which a suite can only name."""
    if ":" in name:
        return load_target(name)
    known = [each for each in optim.__all__ if each[0].isupper() and each != "Optimizer"]
    for each in known:
        if canonical(each) == canonical(name.removeprefix("torch.optim.")):
            return getattr(optim, each)
    raise ValueError(
        f"base_optimizer '{name}' is neither in torch.optim nor module:Class. "
        + suggest(name, known)
    )


def _check_group_options(entry: OptimizerTechnique, optimizer: Optimizer, rules: Rules) -> None:
    """torch accepts any key in a group, so a misspelled one would do nothing."""
    for selector, rule in rules.items():
        known = dict.fromkeys(["lr_scale", *optimizer.defaults, *list(_signature(entry))[1:]])
        for name in rule:
            if name not in known:
                raise GroupError((selector, name), f"unknown key. {suggest(name, known)}")


def _signature(entry: OptimizerTechnique) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(load_target(entry.factory)).parameters


def _has_own_param_groups(entry: OptimizerTechnique, options: Mapping[str, Any]) -> bool:
    if not entry.open_options:
        return PARAM_GROUPS in entry.options
    arguments = _signature(entry)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in arguments.values())
    return PARAM_GROUPS in list(arguments)[1:] or (
        takes_any and not is_rules(options[PARAM_GROUPS])
    )


def _asks_for_model(entry: OptimizerTechnique) -> bool:
    """An argument such as `model="fast"` or `model: str | None = None` means something else."""
    argument = _signature(entry).get("model")
    if argument is None or _PLAIN_TYPE.search(str(argument.annotation)):
        return False
    return argument.default is None or argument.default is argument.empty


def _resolve(name: str, given: dict[str, Any]) -> tuple[OptimizerTechnique, dict[str, Any]]:
    if ":" in name:
        entry = catalog.custom("optimizer", name.rpartition(":")[2], name)
    else:
        entry = catalog.find("optimizer", name)
    assert isinstance(entry, OptimizerTechnique)
    groups = {PARAM_GROUPS: given[PARAM_GROUPS]} if PARAM_GROUPS in given else {}
    rest = {key: value for key, value in given.items() if key not in groups}
    options = entry.checked(rest, unread=(Tensor,)) | dict(entry.fixed) | groups
    _require_library(entry)
    return entry, options


def _require_library(entry: OptimizerTechnique) -> None:
    """Say what to install, since a library's module and its package may differ in name."""
    if need := next((need for need in entry.needs if need.package), None):
        try:
            load_target(entry.factory)
        except ModuleNotFoundError as error:
            reason = need.unmet_reason(Host(device="cpu"))
            raise ModuleNotFoundError(f"{entry.name} {reason}", name=error.name) from error
