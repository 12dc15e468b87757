"""The state of `MasterWeights`, rearranged by the model's parameters.

The inner optimizer keeps its state by master tensor. Users and `torch.distributed.checkpoint` look
it up by the model's parameters, and expect each master weight to be saved with it.
"""

import copy
from collections import OrderedDict
from dataclasses import dataclass
from itertools import count
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optlab.optim.groups import ParamGroup
from optlab.optim.master_copy import MasterCopy
from optlab.optim.packing import MASTER, StateDict


class _StateWithMaster(dict[str, Any]):
    """The inner optimizer's state of one parameter, and its master. Changes reach that state."""

    def __init__(self, inner: dict[str, Any], master: Tensor) -> None:
        super().__init__(inner | {MASTER: master})
        self._inner = inner

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key != MASTER:
            self._inner[key] = value

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def pop(self, key: str, *default: Any) -> Any:
        self._inner.pop(key, None)
        return super().pop(key, *default)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def clear(self) -> None:
        self._inner.clear()
        super().clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (list(self.items()),)  # which `weights_only=True` can load


@dataclass(frozen=True)
class MasterLayout:
    """Implements the `Wrapper` methods of the same names, for the present groups and copies."""

    groups: list[ParamGroup]
    """The wrapper's groups, which hold the model's parameters."""
    inner: Optimizer
    masters: list[MasterCopy]

    def states(self) -> dict[Tensor, Any]:
        saved = self.saved_states()
        owners: dict[Tensor, Tensor] = {m.tensor: m.params[0] for m in self.masters if not m.flat}
        return {
            owners.get(key, key): saved[owners[key]] if key in owners else state
            for key, state in self.inner.state.items()
            if state  # schedulefree's train() leaves empty ones.
        }

    def saved_states(self) -> dict[Tensor, Any]:
        owners = self._owners()
        states = {owners.get(key, key): state for key, state in self.inner.state.items()}
        return {p: _StateWithMaster(states.get(p, {}), x) for p, x in self._copies().items()}

    def _params(self) -> list[Tensor]:
        return [param for group in self.groups for param in group["params"]]

    def _owners(self) -> dict[Tensor, Tensor]:
        """The parameter that stands for each master. For a flat one, that is its first."""
        return {master.tensor: master.params[0] for master in self.masters}

    def _copies(self) -> dict[Tensor, Tensor]:
        return dict(pair for each in self.masters for pair in each.split(each.tensor.detach()))

    def _positions(self) -> list[list[int]]:
        """The inner optimizer's groups, as the positions of their owners among the parameters."""
        owners, positions = self._owners(), {p: index for index, p in enumerate(self._params())}
        groups = self.inner.param_groups
        return [[positions[owners.get(each, each)] for each in group["params"]] for group in groups]

    def fold(self, saved: StateDict) -> StateDict:
        moves: dict[int, int] = {}
        groups, indices = [], count()
        for own, inner, positions in zip(
            self.groups, saved["param_groups"], self._positions(), strict=True
        ):
            moves.update(zip(inner["params"], positions, strict=True))
            groups.append({**inner, "params": [next(indices) for _ in own["params"]]})
        state, copies = {moves.get(k, k): v for k, v in saved["state"].items()}, self._copies()
        for index, param in enumerate(self._params()):
            if param in copies:
                state[index] = {**state.get(index, {}), MASTER: copies[param]}
        shapes = [list(tensor.shape) for tensor in saved["master_weights"]]
        rest = {key: value for key, value in saved.items() if key != "master_weights"}
        return {**rest, "state": state, "param_groups": groups, "master_shapes": shapes}

    def unfold(self, folded: StateDict) -> StateDict:
        folded = dict(folded)
        state = {key: copy.copy(value) for key, value in folded["state"].items()}
        copies = {p: state.get(i, {}).pop(MASTER, None) for i, p in enumerate(self._params())}
        if "master_weights" not in folded:
            self.check_shapes(folded.pop("master_shapes"))
            folded["master_weights"] = [master.join(copies) for master in self.masters]
        own: dict[Any, Any] = {key: value for key, value in state.items() if isinstance(key, str)}
        groups, indices = [], count()
        for inner, saved, positions in zip(
            self.inner.param_groups, folded["param_groups"], self._positions(), strict=True
        ):
            members = [next(indices) for _ in positions]
            own |= {i: state[at] for i, at in zip(members, positions, strict=True) if state.get(at)}
            groups.append({**saved, "params": members})
            if "param_names" not in inner:
                groups[-1].pop("param_names", None)
        return {**folded, "state": own, "param_groups": groups}

    def check_shapes(self, shapes: list[list[int]]) -> None:
        if shapes != [list(master.tensor.shape) for master in self.masters]:
            raise ValueError("state_dict was saved with other parameters in half precision")
