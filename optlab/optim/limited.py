"""Building users' optimizers that refuse the usual parameter groups."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from optlab.nn.roles import find_roles, written_name
from optlab.optim.groups import ParamGroup
from optlab.optim.state import run_closure

Make = Callable[[list[Any]], Optimizer]
_SINGLE_GROUP = "takes a single group, so any weight decay reaches biases and norms too."


def build_limited(
    make: Make, groups: list[Any], model: nn.Module | None, may_merge: bool
) -> tuple[Optimizer, str | None]:
    """An optimizer on the groups, or on the nearest form that it takes, with what then changed.

    If it takes none, this raises what it raised for the groups themselves.
    """
    if not all(isinstance(group, dict) for group in groups):
        return make(groups), None
    untouched = [dict(group) for group in groups]  # Optimizers write into their groups.
    try:
        return make(groups), None
    except Exception as error:
        for attempt, change in _other_forms(make, untouched, model, str(error)):
            with suppress(Exception):
                optimizer = attempt()
                if change == _SINGLE_GROUP and not may_merge:
                    break
                return optimizer, change
        raise


def _other_forms(
    make: Make, groups: list[ParamGroup], model: nn.Module | None, refusal: str
) -> Iterator[tuple[Callable[[], Optimizer], str | None]]:
    def bare() -> list[ParamGroup]:
        return [{key: x for key, x in each.items() if key != "param_names"} for each in groups]

    # Some optimizers refuse names, or mix in groups without them, which torch refuses.
    if any("param_names" in group for group in groups):
        yield lambda: make(bare()), None
    hidden, rest = _split_hidden(groups, model)
    if "use_muon" in refusal:
        marked = [g | {"use_muon": True} for g in hidden] + [g | {"use_muon": False} for g in rest]
        yield lambda: make(marked), "asks for use_muon, which was set for the hidden matrices."
    if len(groups) > 1:
        params = [param for group in groups for param in group["params"]]
        yield lambda: make([{"params": params}]), _SINGLE_GROUP
    if hidden and any(param.ndim != 2 for group in rest for param in group["params"]):
        change = (
            "takes matrices only. It updates the hidden ones, and AdamW updates the other "
            "parameters with the same lr and weight decay, unless param_groups gives them others."
        )
        yield lambda: WithAdamW(make(hidden), rest), change


def _split_hidden(
    groups: list[ParamGroup], model: nn.Module | None
) -> tuple[list[ParamGroup], list[ParamGroup]]:
    """Hidden matrices and the rest. It goes by names, since the groups may hold master copies."""
    outer = set()
    if model is not None:
        matrices = set(find_roles(model)["matrices"])
        outer = {written_name(name) for name, p in model.named_parameters() if p not in matrices}
    halves: tuple[list[ParamGroup], list[ParamGroup]] = ([], [])
    for group in groups:
        params = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        names = group.get("param_names", [None] * len(params))
        hidden = [p.ndim == 2 and name not in outer for p, name in zip(params, names, strict=True)]
        options = {key: value for key, value in group.items() if key != "param_names"}
        for half, wanted in zip(halves, (True, False), strict=True):
            if own := [
                p for p, is_hidden in zip(params, hidden, strict=True) if is_hidden == wanted
            ]:
                half.append(options | {"params": own})
    return halves


class WithAdamW(Optimizer):
    """An optimizer of matrices, and AdamW on further groups, which share one state."""

    def __init__(self, matrices: Optimizer, groups: list[ParamGroup]) -> None:
        shared = {k: x for k, x in matrices.defaults.items() if k in ("lr", "weight_decay")}
        shared.setdefault("weight_decay", 0.0)
        self._parts = (matrices, AdamW(groups, **shared))
        self._first_adamw_group = len(matrices.param_groups)
        super().__init__([group for part in self._parts for group in part.param_groups], {})
        self.defaults = dict(matrices.defaults)
        self.state = matrices.state

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss, cut = run_closure(closure), self._first_adamw_group
        halves = self.param_groups[:cut], self.param_groups[cut:]
        for part, groups in zip(self._parts, halves, strict=True):
            part.param_groups, part.state = groups, self.state  # Loading replaces both.
            part.step()
        return loss
