"""A wrapper with one inner optimizer for each parameter."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optlab.optim.groups import ParamGroup, Params
from optlab.optim.linked_group import LinkedGroup, options_of
from optlab.optim.packing import StateDict
from optlab.optim.wrapper import MakeOptimizer, Wrapper, build_inner, load_inner


class PerParameter(Wrapper):
    """Updates each parameter on its own, which is exact unless the optimizer sums over them.

    `make_optimizer` gets one group at a time: the parameter, its group's keys, and `param_offset`,
    its index among all parameters, from which our optimizers derive their random streams.
    """

    def __init__(self, params: Params, make_optimizer: MakeOptimizer) -> None:
        self._make_optimizer = make_optimizer
        self._optimizers: dict[Tensor, Optimizer] = {}
        super().__init__(params)

    def inner_optimizers(self) -> list[Optimizer]:
        return list(self._optimizers.values())

    def _build(self, group: ParamGroup) -> Optimizer:
        """The optimizer for a group of one parameter."""
        optimizer = build_inner(self._make_optimizer, [group])
        if len(optimizer.param_groups) != 1:
            raise ValueError(
                "make_optimizer must keep the one group that it is given, and add none"
            )
        return optimizer

    @contextmanager
    def _using(self, param: Tensor) -> Iterator[Optimizer]:
        """A parameter's optimizer, ready to read and write the parameter."""
        yield self._optimizers[param]

    def _wrap(self, groups: list[ParamGroup]) -> list[LinkedGroup]:
        built: dict[Tensor, Optimizer] = {}
        for group in groups:
            for index, param in enumerate(group["params"]):
                offset = group.get("param_offset", 0) + len(self._optimizers) + len(built)
                own = {**options_of(group), "params": [param], "param_offset": offset}
                if "param_names" in group:
                    own["param_names"] = [group["param_names"][index]]
                built[param] = self._build(own)
        if self._ready and any(group.get("train_mode") for group in self.param_groups):
            for optimizer in built.values():  # Schedule-free optimizers start in eval mode.
                getattr(optimizer, "train", lambda: None)()
        _reconcile(_innermost(self.inner_optimizers()), _innermost(list(built.values())))
        self._optimizers.update(built)
        return [LinkedGroup(group, [(built[p], 0) for p in group["params"]]) for group in groups]

    def _relink(self, layout: list[list[int]], options: list[ParamGroup]) -> None:
        self._optimizers = {param: self._optimizers[param] for param in self._params()}
        self.param_groups = [
            LinkedGroup(group, [(self._optimizers[param], 0) for param in group["params"]])
            for group in self.param_groups
        ]

    def _states(self) -> dict[Tensor, Any]:
        states = {
            param: optimizer.state.get(optimizer.param_groups[0]["params"][0])
            for param, optimizer in self._optimizers.items()
        }
        return {param: state for param, state in states.items() if state}

    def _saved_states(self) -> dict[Tensor, Any]:
        wrappers = [each for each in self._optimizers.values() if isinstance(each, Wrapper)]
        return {p: state for each in wrappers for p, state in each._saved_states().items()}

    @torch.no_grad()
    def _switch(self, mode: str) -> None:
        for param in self._optimizers:
            with self._using(param) as optimizer:
                getattr(optimizer, mode, lambda: None)()

    def _save(self) -> StateDict:
        """`state` and `param_groups` as one optimizer would have them, and the rest in `inner`."""
        self._refresh_groups()
        state, inner = {}, []
        for index, optimizer in enumerate(self._optimizers.values()):
            saved = optimizer.state_dict()
            rest = dict(saved["state"])
            if 0 in rest:
                state[index] = rest.pop(0)
            inner.append({**saved, "state": rest})
        indices, groups = iter(range(len(inner))), []
        for group in self.param_groups:
            members = [next(indices) for _ in group["params"]]
            # Use the saved options, not the live ones: a device counter is saved as a number, and
            # `_load` would mistake the tensor for a user's edit and share it between all
            # optimizers.
            options = options_of(inner[members[0]]["param_groups"][0]) if members else {}
            groups.append({**group, **options, "params": members})
        return {"state": state, "param_groups": groups, "inner": inner}

    def _fold(self, saved: StateDict) -> StateDict:
        """Keep of each inner optimizer only how it differs from its group."""
        differences = []
        for optimizer, inner, options in zip(
            self._optimizers.values(), saved["inner"], _options_by_parameter(saved), strict=True
        ):
            (own,) = inner["param_groups"]
            # A wrapper's `state` and `param_groups` hold all of it.
            rest = {"state": inner["state"]} if isinstance(optimizer, Wrapper) else inner
            changed = {k: v for k, v in own.items() if k not in options or not _same(options[k], v)}
            absent = [key for key in options if key not in own]
            differences.append({**rest, "param_groups": (changed, absent)})
        return {**saved, "inner": None, "differences": differences}

    def _unfold(self, folded: StateDict) -> StateDict:
        if "differences" not in folded:
            return folded
        inner = []
        for rest, options in zip(folded["differences"], _options_by_parameter(folded), strict=True):
            changed, absent = rest["param_groups"]
            group = {key: value for key, value in options.items() if key not in absent} | changed
            inner.append({**rest, "param_groups": [group]})
        return {**folded, "inner": inner}

    def _load(self, state_dict: StateDict) -> None:
        state, inner = state_dict["state"], state_dict["inner"]
        for index, param in enumerate(self._optimizers):
            own = {0: state[index]} if index in state else {}
            with self._using(param) as optimizer:
                load_inner(optimizer, {**inner[index], "state": {**inner[index]["state"], **own}})
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            # Each inner group has its own counters. Take only what differs from them: what was
            # edited in the dictionary, as users do to change the lr of a checkpoint.
            first = inner[saved["params"][0]]["param_groups"][0] if saved["params"] else {}
            for key, value in options_of(saved).items():
                if key not in first or not _same(first[key], value):
                    group[key] = copy.deepcopy(value)


def _options_by_parameter(state_dict: StateDict) -> list[ParamGroup]:
    return [options_of(group) for group in state_dict["param_groups"] for _ in group["params"]]


def _innermost(optimizers: list[Optimizer]) -> list[Optimizer]:
    return [
        found
        for each in optimizers
        for found in (_innermost(each.inner_optimizers()) if isinstance(each, Wrapper) else [each])
    ]


def _reconcile(earlier: list[Optimizer], added: list[Optimizer]) -> None:
    """Let an optimizer class decide what depends on all parameters, unseen by one instance."""
    hooks = dict.fromkeys(getattr(each, "reconcile_shares", None) for each in added)
    for hook in filter(None, hooks):
        hook(earlier, added)


def sums_over_parameters(optimizer: Optimizer) -> bool:
    """Whether the step size comes from all parameters together, as Prodigy's `d` does.

    Other optimizers can say so with an attribute `needs_all_gradients`.
    """
    if isinstance(optimizer, Wrapper):
        return any(map(sums_over_parameters, optimizer.inner_optimizers()))
    keys = {*optimizer.defaults, *optimizer.param_groups[0]}
    # `d` alone says nothing: it is also Adafactor's clipping threshold.
    estimates_d = "d0" in keys or {"d", "k"} <= keys
    return bool(getattr(optimizer, "needs_all_gradients", estimates_d))


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return torch.equal(torch.as_tensor(first).cpu(), torch.as_tensor(second).cpu())
    return bool(first == second)
