"""Base class of optimizer wrappers: parameter groups, train and eval modes, and state dicts."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Adam, Optimizer

from optlab.optim.groups import ParamGroup, Params
from optlab.optim.linked_group import LinkedGroup, options_of
from optlab.optim.model_changes import check_model
from optlab.optim.packing import (
    PACKED,
    StateDict,
    check_header,
    header,
    is_packed,
    is_standard,
    pack,
    unpack,
)
from optlab.optim.regrouping import adopt_saved_groups
from optlab.optim.schedules import is_schedule_free
from optlab.optim.state import load_state_exactly

MakeOptimizer = Callable[[Any], Optimizer]


class _State(defaultdict[Tensor, Any]):
    """Lists the inner optimizers' state, and finds the master weights that are saved with it.

    torch.distributed.checkpoint looks up the names to load here. But it creates the inner state
    only while this is empty, so a parameter is not listed for its master weight alone.
    """

    def __init__(self, listed: dict[Tensor, Any], saved: Callable[[], dict[Tensor, Any]]) -> None:
        super().__init__(dict, listed)
        self._saved = saved

    def __missing__(self, param: Tensor) -> Any:
        return self._saved().get(param, {})

    def copy(self) -> Any:
        return defaultdict(dict, self)

    __copy__ = copy

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()


class Wrapper(Optimizer):
    """An optimizer whose `param_groups` hold the model's parameters, which inner optimizers update.

    Frozen parameters are left out, so that they cost no copy and no state.
    """

    param_groups: list[Any]
    _members: list[list[Tensor]] | None = None

    def __init__(self, params: Params) -> None:
        self._frozen: list[Tensor] = []
        self._ready = False
        super().__init__(params, {})  # type: ignore[arg-type]
        if not self._params():
            raise ValueError("params holds no parameter that requires a gradient")
        self._adopt(0)
        self._ready = True

    def inner_optimizers(self) -> list[Optimizer]:
        """The optimizers that `make_optimizer` built."""
        raise NotImplementedError

    def _wrap(self, groups: list[ParamGroup]) -> list[LinkedGroup]:
        """Pass new groups to the inner optimizers, and return the groups linked to theirs."""
        raise NotImplementedError

    def _relink(self, layout: list[list[int]], options: list[ParamGroup]) -> None:
        """Make the inner optimizers follow, after `regroup` has replaced this one's groups."""
        raise NotImplementedError

    def _states(self) -> dict[Tensor, Any]:
        """The inner optimizers' state, by the parameter that it belongs to."""
        raise NotImplementedError

    def _saved_states(self) -> dict[Tensor, Any]:
        """The state of the parameters that have a master weight, with that weight."""
        raise NotImplementedError

    def _save(self) -> StateDict:
        raise NotImplementedError

    def _load(self, state_dict: StateDict) -> None:
        raise NotImplementedError

    def _fold(self, saved: StateDict) -> StateDict:
        """What `_save` gave, numbered as the model's parameters are, with all bulk in `state`."""
        raise NotImplementedError

    def _unfold(self, folded: StateDict) -> StateDict:
        """Undo `_fold`, for `_load`."""
        raise NotImplementedError

    def _switch(self, mode: str) -> None:
        """Call `train` or `eval` on the inner optimizers, and show the result in the model."""
        raise NotImplementedError

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        return _State(self._states(), self._saved_states)

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        if self._ready:
            raise AttributeError("state belongs to the inner optimizers; use load_state_dict")

    def add_param_group(self, param_group: ParamGroup) -> None:
        group = dict(param_group)
        if not isinstance(group["params"], Tensor | set):
            group["params"] = self._trainable(group)
        # torch checks the group. The defaults are for the inner optimizer to fill in.
        Optimizer([group], {})
        added = set(group["params"])
        if not added.isdisjoint(self._params()):
            raise ValueError("params holds a parameter that is in another group already")
        self.param_groups.append(group)
        if self._ready:
            try:
                self._adopt(len(self.param_groups) - 1)
            except Exception:
                self.param_groups.pop()
                raise
        self._frozen = [param for param in self._frozen if param not in added]

    def _trainable(self, group: ParamGroup) -> list[Any]:
        """A group's entries, named or not, without frozen ones or repeats of a tied weight."""
        entries = list(group["params"])
        if names := group.pop("param_names", None):
            entries = list(zip(names, entries, strict=True))
        kept: dict[int, Any] = {}
        for entry in entries:
            param = entry[1] if isinstance(entry, tuple) else entry
            if isinstance(param, Tensor) and not param.requires_grad:
                self._frozen.append(param)
            else:
                kept.setdefault(id(param), entry)
        return list(kept.values())

    def _adopt(self, first: int) -> None:
        self.param_groups[first:] = self._wrap(self.param_groups[first:])
        self.defaults = self.inner_optimizers()[0].defaults
        for group in self.param_groups[first:]:
            if not group.links:
                group.update({**self.defaults, **group})
            group.refresh()
            group.share_tensors()
            group[PACKED] = self._kind()  # torch loads the keys that the live group has.
        grouped = self._grouped_params()  # One that 0.1.0 pickled has no list of members.
        self._members = [*(self._members or grouped[:first]), *grouped[first:]]

    def _grouped_params(self) -> list[list[Tensor]]:
        return [list(group["params"]) for group in self.param_groups]

    def _refresh_groups(self) -> None:
        for group in self.param_groups:
            group.refresh()

    def _check_model(self, name: str) -> None:
        """Refuse, as the class `name`, a model that the inner optimizers no longer fit."""
        if any(param.requires_grad and self._gets_gradient(param) for param in self._frozen):
            raise RuntimeError(
                f"a parameter that was frozen when {name} was built has a gradient "
                "now. Pass it to add_param_group to train it."
            )
        if self._members and _ids(self._members) != _ids(self._grouped_params()):
            raise RuntimeError(
                f"the parameters in param_groups were changed after {name} was built, and its "
                "inner optimizers hold the old ones. Use add_param_group, or build a new one."
            )
        for inner, param in self._inner_with_placeholders():
            if isinstance(inner, Wrapper):
                inner._check_model(name)
            else:
                casts = getattr(inner, "follows_casts", not isinstance(inner, Adam))
                check_model(inner, name, follows_casts=casts, stands_for=param)

    def _gets_gradient(self, param: Tensor) -> bool:
        return param.grad is not None

    def _inner_with_placeholders(self) -> list[tuple[Optimizer, Tensor | None]]:
        """Each inner optimizer, with the parameter if it holds only a placeholder for one."""
        return [(inner, None) for inner in self.inner_optimizers()]

    def train(self) -> None:
        """Put a schedule-free optimizer's training weights in the model. Others ignore it."""
        self._set_mode("train")

    def eval(self) -> None:
        """Put a schedule-free optimizer's averaged weights in the model. Others ignore it."""
        self._set_mode("eval")

    def _set_mode(self, mode: str) -> None:
        groups = [group for group in self.param_groups if group["params"]]
        # transformers.Trainer calls train() before every micro-batch.
        already = all(group.get("train_mode") is (mode == "train") for group in groups)
        if not already and is_schedule_free(self):
            self._switch(mode)
            self._refresh_groups()

    def state_dict(self) -> StateDict:
        """Everything that an exact resume needs, loadable with `weights_only=True`."""
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        state_dict = {**self._save(), "wrapper": header(self._kind(), self.param_groups)}
        if is_standard(state_dict):
            state_dict |= pack(self._fold(state_dict), self.param_groups)
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state_dict = post_hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(
        self, state_dict: StateDict, overrides: Mapping[str, Any] | None = None
    ) -> None:
        """Load a state with its dtypes intact.

        Args:
            state_dict: From `state_dict()` of the same kind of wrapper.
            overrides: Options that replace the saved ones in every group, such as `{"lr": 1e-4}`.
        """
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        if packed := is_packed(state_dict):
            state_dict = unpack(state_dict)
        adopt_saved_groups(self, state_dict)
        check_header(state_dict.pop("wrapper", None), self._kind(), self.param_groups)
        overrides = dict(overrides or {})
        known = {key for group in self.param_groups for key in options_of(group)}
        if unknown := overrides.keys() - known:
            raise ValueError(
                f"overrides names {min(unknown)!r}, which is not an option of any group"
            )
        self._load(self._unfold(state_dict) if packed else state_dict)
        for group in self.param_groups:
            group.refresh()
            for key in overrides.keys() & group.keys():
                _assign(group, key, overrides[key])
            # A scheduler that is built afterwards would go back to the saved initial_lr.
            if "lr" in overrides and "initial_lr" in group and "initial_lr" not in overrides:
                _assign(group, "initial_lr", overrides["lr"])
            group.share_tensors()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _follow_regrouping(self, layout: list[list[int]], options: list[ParamGroup]) -> None:
        self._relink(layout, options)
        self._members = self._grouped_params()
        for group in self.param_groups:
            group[PACKED] = self._kind()

    def _kind(self) -> str:
        """The name under which states are saved; subclasses made by users share it."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        # Schedulers put a `step` on the instance that is bound to this very object.
        return {key: value for key, value in self.__dict__.items() if key != "step"}


def build_inner(make_optimizer: MakeOptimizer, params: list[Any]) -> Optimizer:
    """Call the user's factory, and check that its optimizer updates exactly what it was given."""
    if not callable(make_optimizer):
        raise ValueError(
            "make_optimizer must be a function from parameter groups to an optimizer, such as "
            f"`lambda groups: torch.optim.AdamW(groups)`, not a {type(make_optimizer).__name__}"
        )
    given = _identities(params if isinstance(params[0], dict) else [{"params": params}])
    optimizer = make_optimizer(params)
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"make_optimizer returned a {type(optimizer).__name__}, not an optimizer")
    if _identities(optimizer.param_groups) != given:
        raise ValueError(
            "make_optimizer must build its optimizer on all that it is given and nothing else, "
            "not on the model's own parameters. Pass your groups to the wrapper."
        )
    if isinstance(optimizer, LBFGS):
        raise ValueError("make_optimizer returned LBFGS, which must run the closure itself")
    return optimizer


def load_inner(optimizer: Optimizer, state_dict: StateDict) -> None:
    """Load with an optimizer's own loader, or, if it has only torch's, without torch's casts."""
    if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
        optimizer.load_state_dict(state_dict)
        return
    load_state_exactly(optimizer, state_dict)
    shared = {key: value for key, value in state_dict["state"].items() if isinstance(key, str)}
    optimizer.state.update(shared)  # type: ignore[arg-type]


def _ids(groups: list[list[Tensor]]) -> list[list[int]]:
    return [list(map(id, params)) for params in groups]


def _identities(groups: list[ParamGroup]) -> set[int]:
    return {id(param) for group in groups for param in group["params"]}


def _assign(group: ParamGroup, key: str, value: Any) -> None:
    old = group[key]
    group[key] = old.new_tensor(float(value)) if isinstance(old, Tensor) else value
