"""The updater that leaves scaling, reducing, clipping and stepping to DeepSpeed's engine."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optlab.errors import InvalidError
from optlab.worker.meters.storage import plain_tensors, total_bytes
from optlab.worker.train.run import Run
from optlab.worker.train.updater import Scheduler, Updater
from optlab.worker.train.wrapped import LiveGradients

# Where the wrappers of stages 1 and 2, stage 3, bf16 with fp32 gradients, and stage 0 keep them.
_MASTERS = (
    "single_partition_of_fp32_groups",
    "fp32_partitioned_groups_flat",
    "fp32_groups_flat_partition",
    "fp32_groups",
)
_GRADIENTS = (
    "averaged_gradients",
    "all_grad_tensors",
    "accumulated_grads_in_cpu",
    "grad_partitions_flat_buffer",
    "grad_partitions_flat_buffers",
    "fp32_groups_gradients_flat",
)


class EngineScheduler(Scheduler):
    """Wraps a DeepSpeed scheduler. It is set from the update count, so it needs no checkpoint."""

    def __init__(self, updater: "EngineUpdater", theirs: Any, peaks: list[float]) -> None:
        super().__init__(updater.optimizer, updater.run.cell.train)
        self._theirs, self.peaks = theirs, peaks

    def prepare(self, updates: int) -> None:
        # The engine would step it after each update, from -1.
        if updates:
            self._theirs.step(updates - 1)


class EngineUpdater(Updater):
    first_loss_gradient: Tensor | None = None
    """The loss's gradient in the first backward pass: the loss scale, if there is one.
    """

    def __init__(self, run: Run, optimizer: Optimizer, config: dict[str, Any]) -> None:
        import deepspeed
        from deepspeed.runtime.config import DeepSpeedConfigError

        super().__init__(run)
        self.optimizer = optimizer
        self._peaks = [float(group.get("lr") or 0.0) for group in optimizer.param_groups]
        # Hooks run in order, so this one sees each gradient before the engine frees it.
        self.live = LiveGradients(self.params)
        stage, fp16 = config["zero_optimization"]["stage"], config["fp16"]
        with ExitStack() as stack:
            if not stage and (fp16["enabled"] or config["bf16"]["enabled"]):
                # Stage 0 makes its state by a step on zero gradients, which decays the weights.
                stack.callback(setattr, optimizer, "step", optimizer.step)
                optimizer.step = lambda closure=None: None  # type: ignore[method-assign,assignment]
            try:
                self.engine = deepspeed.initialize(
                    model=run.objective, optimizer=optimizer, config=copy.deepcopy(config)
                )[0]
            except (DeepSpeedConfigError, AssertionError, TypeError, ValueError) as error:
                raise InvalidError(f"DeepSpeed refuses this cell: {error}") from error
        self.wrapper = self.engine.optimizer
        if self.wrapper is not optimizer:
            # Adagrad makes its state at once, for tensors that it no longer updates. ZeRO also
            # builds it again.
            optimizer.state.clear()
            self.optimizer = self.wrapper.optimizer
        self._scheduler, self.engine.lr_scheduler = self.engine.lr_scheduler, None
        self._scaler = None
        if fp16["enabled"]:
            self._scaler = self.wrapper.loss_scaler if stage else self.wrapper.loss_scale_config
            self._scaler.cur_scale = 2.0 ** fp16["initial_scale_power"]  # stage 0 ignores it

    def make_scheduler(self) -> Scheduler:
        if self._scheduler is None:
            return super().make_scheduler()
        params = self.engine.scheduler_params()
        peak = params.get("warmup_max_lr", params.get("cycle_max_lr"))
        peaks = [float(peak)] if isinstance(peak, int | float) else peak or self._peaks
        return EngineScheduler(self, self._scheduler, peaks)

    def backward(self, loss: Tensor, last: bool) -> None:
        if self._scaler is not None and not self.engine.zero_optimization_stage():
            # At stage 0, DeepSpeed 0.20 divides the gradients by a scale that it never applied.
            # Setting the first gradient, and not multiplying it, is also right where it does.
            scale = self._scaler.cur_scale
            loss.register_hook(lambda gradient: torch.ones_like(gradient) * scale)
        if self.first_loss_gradient is None:
            loss.register_hook(partial(setattr, self, "first_loss_gradient"))
        self.engine.backward(loss, scale_wrt_gas=False)
        if not last:
            self.engine.step()  # only counts the micro-batch

    def step(self) -> bool:
        try:
            self.engine.step()
        except Exception as error:
            if "loss scale already at minimum" in str(error):
                raise FloatingPointError("the gradients overflowed at the lowest scale") from error
            raise
        if self._scaler is None and not self.engine.was_step_applied():
            raise FloatingPointError("a gradient was NaN or infinite")
        return bool(self.engine.was_step_applied())

    def loss_scale(self) -> float | None:
        return None if self._scaler is None else float(self._scaler.cur_scale)

    def gradient_norm(self) -> float | None:
        return None if self.engine.zero_optimization_stage() else super().gradient_norm()

    def gradients(self) -> list[Tensor]:
        own = [getattr(each, "grad_accum", None) for each in self.params]
        own += [each.grad for each in (*self.params, *self.master_weights())]
        kept = [getattr(self.wrapper, name, None) for name in _GRADIENTS]
        return self._on_device([own, kept])

    def gradient_bytes(self) -> int:
        return max(self.live.peak_bytes, super().gradient_bytes())

    def held(self, params: Iterable[Tensor]) -> list[Tensor]:
        """This rank's part of each parameter: at stage 3 a shard, and otherwise all."""
        return [getattr(param, "ds_tensor", param) for param in params]

    def weight_tensors(self) -> list[Any]:
        return self._on_device([super().weight_tensors(), self.held(self.run.model.parameters())])

    def trained_tensors(self) -> list[Tensor]:
        return self.held(self.params)

    def master_weights(self) -> list[Tensor]:
        name = next((name for name in _MASTERS if hasattr(self.wrapper, name)), "")
        return list(plain_tensors(getattr(self.wrapper, name, None)))

    def state_tensors(self) -> list[Any]:
        return self._on_device(super().state_tensors())

    def buffer_bytes(self) -> int:
        """Buckets and gradient buffers that outlive a step."""
        buckets = getattr(self.wrapper, "ipg_buckets", {}).values()
        kept = self._on_device([self.gradients(), [bucket.buffer for bucket in buckets]])
        return total_bytes(kept, without=[self.weight_tensors(), self.state_tensors()])

    def _on_device(self, tensors: list[Any]) -> list[Tensor]:
        """Leave out offloaded tensors, which take no device memory."""
        return [t for t in plain_tensors(tensors) if t.device.type == self.run.device.type]

    def state_dict(self) -> dict[str, Any]:
        """Plain values only. DeepSpeed's own holds objects that `weights_only` cannot load."""
        with self._holding_partitions():
            state = super().state_dict()
        scaler = vars(self._scaler) if self._scaler else {}
        return state | {
            "masters": [master.detach() for master in self._saved_masters()],
            "scaler": {key: value for key, value in scaler.items() if type(value) in (int, float)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._holding_partitions():
            super().load_state_dict(state)
        for master, saved in zip(self._saved_masters(), state["masters"], strict=True):
            master.detach().copy_(saved)
        for key, value in state["scaler"].items():
            setattr(self._scaler, key, value)

    def _saved_masters(self) -> list[Tensor]:
        """In the order of the optimizer's groups, which a state of earlier groups has changed."""
        held = (param for group in self.optimizer.param_groups for param in group["params"])
        places = {id(param): place for place, param in enumerate(held)}
        return sorted(self.master_weights(), key=lambda master: places.get(id(master), 0))

    def model_state(self) -> dict[str, Any]:
        shards = {name: param.ds_tensor.detach() for name, param in self._sharded()}
        return self.run.model.state_dict() | shards

    def load_model_state(self, state: dict[str, Any]) -> None:
        self.engine.empty_partition_cache()
        sharded = dict(self._sharded())
        for name, param in sharded.items():
            param.ds_tensor.detach().copy_(state[name])
        whole = {name: value for name, value in state.items() if name not in sharded}
        self.run.model.load_state_dict(whole, strict=not sharded)

    def whole_weights(self) -> dict[str, Any]:
        from deepspeed.runtime.zero import GatheredParameters

        state = self.run.model.state_dict()
        for name, param in self._sharded():
            with GatheredParameters([param]):
                state[name] = param.detach().to("cpu", copy=True)
        return state

    def _sharded(self) -> list[tuple[str, Any]]:
        named = self.run.model.named_parameters(remove_duplicate=False)
        return [(name, param) for name, param in named if hasattr(param, "ds_tensor")]

    @contextmanager
    def _holding_partitions(self) -> Iterator[None]:
        """At stage 3 the optimizer's groups are empty between steps."""
        if self.engine.zero_optimization_stage() != 3:
            yield
            return
        self.wrapper._set_fp32_optimizer_param_groups()
        try:
            yield
        finally:
            self.wrapper._clear_fp32_optimizer_param_groups()
