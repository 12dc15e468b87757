"""Updaters do everything between a loss and new weights: scaling, clipping and stepping."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optlab.optim.dtensors import gathered
from optlab.optim.galore.int8_tensor import Int8Weight
from optlab.optim.schedules import lr_factor
from optlab.optim.wrapper import load_inner
from optlab.schema.settings import Train
from optlab.worker.meters.storage import state_of, total_bytes, weights_of

if TYPE_CHECKING:
    from optlab.worker.train.run import Run


class Scheduler:
    """Sets each group's lr from the count of applied updates, so a skipped step leaves it alone."""

    def __init__(self, optimizer: Optimizer, train: Train) -> None:
        self._optimizer = optimizer
        self._train = train
        self.peaks = [float(group.get("lr") or 0.0) for group in optimizer.param_groups]

    def prepare(self, updates: Any) -> None:
        """Set the lr for the update that follows `updates` applied ones."""
        factor = self._factor(updates)
        for group, peak in zip(self._optimizer.param_groups, self.peaks, strict=True):
            if isinstance(group.get("lr"), Tensor):
                group["lr"].fill_(peak * factor)  # a new float would recompile a compiled step
            elif peak:
                group["lr"] = peak * factor

    def _factor(self, updates: int) -> float:
        schedule, steps = self._train.schedule, self._train.steps
        shape = schedule.min_ratio, schedule.decay, schedule.from_zero
        return lr_factor(updates, schedule.name, steps, schedule.warmup_steps(steps), *shape)


class DeviceScheduler(Scheduler):
    """For a fused step that skips on the device: the count may be a tensor, and the lr is one."""

    def __init__(self, optimizer: Optimizer, train: Train, device: torch.device) -> None:
        super().__init__(optimizer, train)
        self._factors = torch.tensor(list(map(self._factor, range(train.steps + 1))), device=device)

    def prepare(self, updates: int | Tensor) -> None:
        # Indexing with a tensor of one number would read it.
        on_device = isinstance(updates, Tensor)
        factor = self._factors.take(updates) if on_device else self._factors[updates]  # type: ignore[arg-type]
        for group, peak in zip(self._optimizer.param_groups, self.peaks, strict=True):
            if peak:
                group["lr"] = factor * peak


class Updater(ABC):
    optimizer: Optimizer
    """The schedule sets the lr of its groups."""
    scheduled = True
    """False for an optimizer that takes the place of a schedule."""
    steps_in_backward = False
    """`backward` already changes the weights."""
    clipped_norm: Tensor | float | None = None
    """The true gradient norm of the last step, where clipping had to compute it anyway."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.clip = run.cell.train.clip
        self.params = [param for param in run.model.parameters() if param.requires_grad]

    @abstractmethod
    def backward(self, loss: Tensor, last: bool) -> None:
        """Take a micro-batch's loss, already weighted by its share of the step."""

    @abstractmethod
    def step(self) -> bool | Tensor:
        """Update the weights and drop the gradients. False if an overflow skipped the update.

        The answer is a tensor where only the device knows it yet.
        """

    def step_after(self, loss: Tensor, repeat: Callable[[], Tensor]) -> bool | Tensor:
        """`step`, for an optimizer that wants the step's loss, or its passes run again."""
        return self.step()

    def make_scheduler(self) -> Scheduler:
        return Scheduler(self.optimizer, self.run.cell.train)

    def loss_scale(self) -> float | None:
        """The factor that the gradients carry between `backward` and `step`, if there is one."""
        return None

    def gradients(self) -> list[Tensor]:
        return [param.grad for param in self.params if param.grad is not None]

    def gradient_norm(self) -> float | None:
        """The true norm between `backward` and `step`. The clock is paused for it."""
        if not (gradients := self.gradients()):
            return None
        norms = [
            torch.linalg.vector_norm(_dense(x), dtype=torch.promote_types(x.dtype, torch.float32))
            for x in gradients
        ]
        return number(torch.linalg.vector_norm(torch.stack(norms))) / (self.loss_scale() or 1.0)

    def gradient_bytes(self) -> int:
        """The peak gradient bytes of this step. Call it between `backward` and `step`."""
        return total_bytes(self.gradients())

    def optimizers(self) -> list[Optimizer]:
        """The optimizers that the cell names, from inside any wrapper."""
        return [self.optimizer]

    def weight_tensors(self) -> list[Any]:
        """The model's tensors on this device."""
        return weights_of(self.run.model)

    def trained_tensors(self) -> list[Tensor]:
        """The local part of each trainable parameter."""
        return list(self.params)

    def master_weights(self) -> list[Tensor]:
        """Copies of the weights that the optimizer updates. They count as state."""
        return []

    def state_tensors(self) -> list[Any]:
        states = [state_of(optimizer) for optimizer in self.optimizers()]
        return [*states, *self.master_weights()]

    def model_state(self) -> dict[str, Any]:
        """This rank's model state. Every rank calls this, and saves its own file."""
        return self.run.model.state_dict()

    def load_model_state(self, state: dict[str, Any]) -> None:
        """The state's tensors are on the CPU. `load_state_dict` comes next."""
        self.run.model.load_state_dict(state)

    def whole_weights(self) -> dict[str, Any]:
        """A `state_dict` of the whole model, which may hold DTensors. Every rank must call this."""
        state = self.run.model.state_dict()
        for name, param in self.run.model.named_parameters(remove_duplicate=False):
            if isinstance(param, Int8Weight):  # which only its optimizer would create again
                state = {key: x for key, x in state.items() if not key.startswith(f"{name}_")}
                state[name] = param.decode().cpu()  # all together may not fit the device
        return state

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values alone, so that it loads with `weights_only=True`."""
        return {"optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state["optimizer"]
        # A tensor lr must return to its device, and no loader moves the values of a group.
        for group, own in zip(
            saved.get("param_groups", ()), self.optimizer.param_groups, strict=False
        ):
            for key, value in group.items():
                if isinstance(value, Tensor) and isinstance(own.get(key), Tensor):
                    group[key] = value.to(own[key].device)
        load_inner(self.optimizer, saved)


class StandardUpdater(Updater):
    """Backward, clip, step."""

    def __init__(self, run: Run, optimizer: Optimizer | None = None) -> None:
        super().__init__(run)
        self.optimizer = optimizer or run.make_optimizer(run.make_groups())

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    def step(self) -> bool | Tensor:
        self._clip()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        return True

    def _clip(self) -> None:
        if self.clip:
            self.clipped_norm = torch.nn.utils.clip_grad_norm_(self.params, self.clip)


class ScaledUpdater(StandardUpdater):
    """Steps through torch's GradScaler, which unscales before clipping and skips on overflow."""

    def __init__(self, run: Run, **scaler_options: Any) -> None:
        super().__init__(run)
        self.scaler = torch.amp.GradScaler(run.device.type, **scaler_options)
        self._one = torch.ones((), device=run.device)
        self._fused = getattr(self.optimizer, "_step_supports_amp_scaling", False)

    def make_scheduler(self) -> Scheduler:
        if self._fused and self.run.device.type != "cpu":
            return DeviceScheduler(self.optimizer, self.run.cell.train, self.run.device)
        return super().make_scheduler()

    def backward(self, loss: Tensor, last: bool) -> None:
        self.scaler.scale(loss).backward()

    def step(self) -> bool | Tensor:
        if not self._fused:  # The scaler waits, and calls the optimizer or does not.
            self._step_through_scaler(witness := _StepWitness(self.optimizer))
            return witness.stepped
        # Nothing waits, and a lower scale is the only sign of a skip.
        before = self.scale_on_device()
        self._step_through_scaler(self.optimizer)
        applied = self.scale_on_device() >= before
        return bool(applied) if applied.is_cpu else applied

    def _step_through_scaler(self, optimizer: Any) -> None:
        if self.clip:
            self.scaler.unscale_(optimizer)
            self._clip()
        self.scaler.step(optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=True)

    def scale_on_device(self) -> Tensor:
        """A copy of the loss scale, for which nothing waits."""
        return self.scaler.scale(self._one)

    def loss_scale(self) -> float | None:
        return self.scaler.get_scale() if self.scaler.is_enabled() else None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.scaler.load_state_dict(state["scaler"])


class _StepWitness:
    """Stands in for an optimizer, because GradScaler does not say whether it stepped."""

    stepped = False

    def __init__(self, optimizer: Optimizer) -> None:
        self.param_groups, self._optimizer = optimizer.param_groups, optimizer

    def step(self) -> None:
        self.stepped = True
        self._optimizer.step()


def _dense(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def number(value: Tensor | float) -> float:
    """A scalar as a float. A DTensor is gathered, so every rank must call this."""
    return float(gathered(value))
