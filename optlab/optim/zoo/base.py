"""What the wrapped optimizers share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from optlab.optim.groups import ParamGroup
from optlab.optim.model_changes import check_model
from optlab.optim.state import load_state_exactly, run_closure


class Wrapped(Optimizer):
    """Goes before the library's class among the bases."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The libraries' loaders cast all state to its parameter's dtype."""
        load_state_exactly(self, state_dict)

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = run_closure(closure)
        check_model(self, type(self).__name__, follows_casts=False)
        hidden = [
            (param, param.grad)
            for group in self.param_groups
            for param in group["params"]
            if self._skips(param, group)
        ]
        for param, _ in hidden:
            param.grad = None
        try:
            with self._step_context():
                super().step()
        finally:
            for param, grad in hidden:
                param.grad = grad
        return loss

    def _skips(self, param: Tensor, group: ParamGroup) -> bool:
        return not param.numel()  # The libraries take maxima and means over each tensor.

    def _step_context(self) -> AbstractContextManager[Any]:
        return nullcontext()


@contextmanager
def own_random_stream(optimizer: Optimizer, step: int) -> Iterator[None]:
    """Seed the global generators from the first group's `seed`, and restore them afterwards.

    Otherwise the optimizer's draws would shift the dropout masks of paired runs, differ between
    ranks, and not resume.
    """
    first = optimizer.param_groups[0]
    key = [first["seed"], step, first.get("param_offset", 0)]
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    devices = {param.device for group in optimizer.param_groups for param in group["params"]}
    modules = {each: torch.get_device_module(each) for each in devices if each.type != "cpu"}
    saved = {device: module.get_rng_state(device) for device, module in modules.items()}
    saved_cpu, saved_numpy = torch.get_rng_state(), np.random.get_state()
    try:
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        for device, module in modules.items():
            module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
    finally:
        np.random.set_state(saved_numpy)
        torch.set_rng_state(saved_cpu)
        for device, module in modules.items():
            module.set_rng_state(saved[device], device)
