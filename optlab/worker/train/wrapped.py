"""Updaters for the optimizer wrappers: master weights, lean fp16 and stepping in backward."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optlab.errors import InvalidError
from optlab.optim.half_precision import HalfPrecision
from optlab.optim.in_backward import InBackward
from optlab.optim.master_weights import MasterWeights
from optlab.optim.wrapper import MakeOptimizer, Wrapper
from optlab.worker.meters.storage import total_bytes
from optlab.worker.train.run import Run
from optlab.worker.train.updater import Updater

Wrap = Callable[[Any, MakeOptimizer], Optimizer]
"""Takes parameter groups and the function that builds the cell's optimizer."""


class _WrapperUpdater(Updater):
    def __init__(self, run: Run, wrap: Wrap) -> None:
        super().__init__(run)
        try:
            self.optimizer = wrap(run.make_groups(), run.make_optimizer)
        except ValueError as error:  # what only a user's own optimizer or the model shows
            raise InvalidError(
                str(error).replace("make_optimizer returned", "this cell has")
            ) from error
        self._layers = list(_unwrapped(self.optimizer))
        self._unscaled = [
            each for each in self._layers if isinstance(each, HalfPrecision) and not each.scaler
        ]

    def optimizers(self) -> list[Optimizer]:
        return [each for each in self._layers if not isinstance(each, Wrapper)]

    def master_weights(self) -> list[Tensor]:
        holders = [each for each in self._layers if isinstance(each, MasterWeights)]
        return [master for holder in holders for master in holder.master_params()]

    def _finish_step(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()
        # A lower loss scale cannot fix this, and any other precision would have diverged too.
        if any(each.step_skipped for each in self._unscaled):
            raise FloatingPointError("a gradient was NaN or infinite")


class HalfPrecisionUpdater(_WrapperUpdater):
    """MasterWeights and MemoryEfficientFP16 scale, clip and skip by themselves."""

    optimizer: HalfPrecision
    first_loss_gradient: Tensor | None = None
    """The loss's gradient in the first backward pass: the loss scale, if there is one.
    """

    def backward(self, loss: Tensor, last: bool) -> None:
        if self.first_loss_gradient is None:
            loss.register_hook(partial(setattr, self, "first_loss_gradient"))
        self.optimizer.backward(loss)

    def step(self) -> bool:
        if self.clip:
            self.clipped_norm = self.optimizer.clip_grad_norm(self.clip)
        self._finish_step()
        return not self.optimizer.step_skipped

    def loss_scale(self) -> float | None:
        return self.optimizer.scaler.loss_scale if self.optimizer.scaler else None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"first_loss_gradient": self.first_loss_gradient}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.first_loss_gradient = state["first_loss_gradient"]


class LiveGradients:
    """Tracks the peak number and size of gradients that exist at once."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self.peak_bytes = self.peak_count = 0
        self._holders: list[Tensor] = []
        self._handles = [
            param.register_post_accumulate_grad_hook(self._on_gradient) for param in params
        ]

    def _on_gradient(self, param: Tensor) -> None:
        others = [each for each in self._holders if each.grad is not None and each is not param]
        self._holders = [*others, param]
        self.peak_count = max(self.peak_count, len(self._holders))
        self.peak_bytes = max(self.peak_bytes, total_bytes(each.grad for each in self._holders))

    def stop(self) -> None:
        for handle in self._handles:
            handle.remove()


class InBackwardUpdater(_WrapperUpdater):
    """Updates during the backward pass. `inner` wraps each parameter's own optimizer."""

    steps_in_backward = True

    def __init__(self, run: Run, inner: Wrap | None = None) -> None:
        def wrap(groups: Any, make: MakeOptimizer) -> Optimizer:
            # Hooks run in order, so this one sees each gradient before it is freed.
            self.live = LiveGradients(self.params)
            return InBackward(groups, (lambda group: inner(group, make)) if inner else make)

        super().__init__(run, wrap)

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    def step(self) -> bool:
        self._finish_step()
        return True

    def gradient_bytes(self) -> int:
        return max(self.live.peak_bytes, super().gradient_bytes())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"live": [self.live.peak_bytes, self.live.peak_count]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.live.peak_bytes, self.live.peak_count = state["live"]


def _unwrapped(optimizer: Optimizer) -> Iterator[Optimizer]:
    yield optimizer
    for inner in optimizer.inner_optimizers() if isinstance(optimizer, Wrapper) else ():
        yield from _unwrapped(inner)
