"""Prodigy with schedule-free averaging. Importing this module imports prodigyplus."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from prodigyplus import ProdigyPlusScheduleFree
from torch import Tensor

from optlab.optim.groups import ParamGroup, Params
from optlab.optim.zoo.base import Wrapped, own_random_stream


class ProdigyScheduleFree(Wrapped, ProdigyPlusScheduleFree):
    """One step size for all groups, as in Prodigy, where the library finds one for each."""

    def __init__(self, params: Params, seed: int = 0, **options: Any) -> None:
        ProdigyPlusScheduleFree.__init__(self, params, split_groups=False, **options)
        self.param_groups[0].setdefault("seed", seed)

    def _skips(self, param: Tensor, group: ParamGroup) -> bool:
        # The gradients of a frozen group would lower the step size of the others.
        return (not group["lr"] and not self._creates_state(param)) or super()._skips(param, group)

    def _creates_state(self, param: Tensor) -> bool:
        """As torch.distributed.checkpoint does, by a first step on zeros at lr 0."""
        return not self.state and param.grad is not None and not param.grad.any()

    def _step_context(self) -> AbstractContextManager[Any]:
        groups = self.param_groups
        rounds = any(param.dtype == torch.bfloat16 for each in groups for param in each["params"])
        return own_random_stream(self, groups[0]["k"]) if rounds else nullcontext()

    def train(self) -> None:
        super().train()
        # torch.distributed.checkpoint takes empty entries for a state, and would load nothing.
        for param in [param for param, state in self.state.items() if not state]:
            del self.state[param]
