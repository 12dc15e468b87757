"""Updaters for optimizers that repeat the passes through a closure, or differentiate a gradient."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optlab.worker.train.footprint import checksums
from optlab.worker.train.run import Run
from optlab.worker.train.updater import StandardUpdater


def needs_closure(optimizer: Optimizer) -> bool:
    """It says so, its `step` requires one, or it has the two half-steps of SAM and its kind."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    found = closure is not None and (
        closure.default is closure.empty
        or hasattr(optimizer, "second_step")
        or type(optimizer).__name__ == "AliG"  # which shows no sign until it raises
    )
    return bool(getattr(optimizer, "needs_closure", found))


def needs_graph(optimizer: Optimizer) -> bool:
    """It says so, or its `step` would compute a `hessian` unless it is given one."""
    found = "hessian" in inspect.signature(optimizer.step).parameters
    return bool(getattr(optimizer, "needs_gradient_graph", found))


class ClosureUpdater(StandardUpdater):
    """The step's first pass comes before the optimizer's step, as SAM expects.

    LBFGS instead begins by calling its closure. That call gets the first pass's result, so either
    kind takes exactly the passes of a loop that was written for it.
    """

    def __init__(self, run: Run, optimizer: Optimizer) -> None:
        super().__init__(run, optimizer)
        self.takes_closure, self.keeps_graph = needs_closure(optimizer), needs_graph(optimizer)
        self.calls_closure_first: bool | None = None
        """Whether it does so before it moves the weights. The first step shows it."""
        self.steps = self.calls = self.repeats = 0

    def optimizers(self) -> list[Optimizer]:
        base = getattr(self.optimizer, "base_optimizer", None)
        return [self.optimizer, base] if isinstance(base, Optimizer) else [self.optimizer]

    def backward(self, loss: Tensor, last: bool) -> None:
        with warnings.catch_warnings():  # of a reference cycle, which `zero_grad` ends
            warnings.filterwarnings("ignore", "Using backward.. with create_graph")
            loss.backward(create_graph=self.keeps_graph)

    @torch.no_grad()
    def gradient_norm(self) -> float | None:
        return super().gradient_norm()

    def step_after(self, loss: Tensor, repeat: Callable[[], Tensor]) -> bool | Tensor:
        self.steps += 1
        if not self.takes_closure:
            return self.step()
        self._clip()
        norm, versions = self.clipped_norm, self._versions()
        # A change through `.data` leaves the versions alone, so the first step compares values.
        sums = checksums(self.run) if self.calls_closure_first is None else None
        unused = [loss]

        def closure() -> Tensor:
            self.calls += 1
            untouched = bool(unused) and self._versions() == versions
            if self.calls_closure_first is None:
                self.calls_closure_first = untouched and checksums(self.run) == sums
            if untouched and self.calls_closure_first:
                return unused.pop()
            unused.clear()
            self.repeats += 1
            self._drop_gradients()
            with torch.enable_grad():
                again = repeat()
            self._clip()
            return again

        self.optimizer.step(closure)  # type: ignore[arg-type]
        self._drop_gradients()
        self.clipped_norm = norm
        return True

    def _versions(self) -> list[tuple[int, int | None]]:
        return [(p._version, None if p.grad is None else p.grad._version) for p in self.params]

    def _drop_gradients(self) -> None:
        for param in self.params:
            param.grad = None

    def state_dict(self) -> dict[str, Any]:
        passes = [self.calls_closure_first, self.steps, self.calls, self.repeats]
        return super().state_dict() | {"passes": passes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.calls_closure_first, self.steps, self.calls, self.repeats = state["passes"]
