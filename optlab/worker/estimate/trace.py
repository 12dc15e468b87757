"""A cell's real build, steps and evaluation, on fake tensors."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optlab.catalog.axes import Stage, build_order
from optlab.catalog.host import Host
from optlab.catalog.traits import Trait
from optlab.errors import InvalidError
from optlab.schema.trial import Cell, Trial
from optlab.worker.estimate import cpu, cuda
from optlab.worker.estimate.batches import Batches
from optlab.worker.estimate.fake import DEVICE, FakeTensors
from optlab.worker.estimate.patching import patched
from optlab.worker.estimate.stand_ins import (
    fake_ranks,
    with_host_memory,
    with_torchao_fused,
    without_dry_runs,
    without_kernels,
)
from optlab.worker.estimate.timeline import Block, Span, total
from optlab.worker.meters.storage import plain_tensors, weights_of
from optlab.worker.process.recorder import TrialContext
from optlab.worker.train import build
from optlab.worker.train.batches import MicroBatch
from optlab.worker.train.dry_run import forward_pass
from optlab.worker.train.run import Run, map_tensors
from optlab.worker.train.step import take_step

_NEXT_PHASE = {"data": "forward", "forward": "backward", "backward": "update"}
_SCRATCH = {"cpu": cpu.scratch, "cuda": cuda.scratch}


class Trace:
    """Use it inside `built()`. Its steps may have any batch size."""

    run: Run
    building: Span

    def __init__(self, cell: Cell, host: Host, *, real: bool = False) -> None:
        self.cell, self.host, self.real = cell, host, real
        self.grad_bytes = self.activation_bytes = 0

    @contextmanager
    def built(self) -> Iterator[None]:
        cell, host = self.cell, self.host
        fake = FakeTensors(_SCRATCH.get(host.device), real=self.real, on_cpu=host.device == "cpu")
        self.fake, self.timeline = fake, fake.timeline
        with ExitStack() as stack:
            ranks = stack.enter_context(fake_ranks(cell))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(without_kernels(host))
            stack.enter_context(with_torchao_fused(cell))
            stack.enter_context(without_dry_runs())
            if host.device != "cpu":
                stack.enter_context(with_host_memory())
            make_workload = fake.loading_workload()(build.make_workload)
            stack.enter_context(patched(build, "make_workload", make_workload))
            if host.device == "cuda":
                assert host.capability
                stack.enter_context(cuda.like_cuda(cell, host.capability, fake.real))
                for _ in range(1 + (Trait.TRAINS in cell.measure.traits)):
                    self.timeline.allocate(Block(cuda.workspace_bytes(host.capability)))
            device = torch.device("cpu") if host.device == "cpu" else DEVICE
            # Passes in the build, such as DDP's, must not set a floor for smaller batches.
            trial = Trial(cell=cell.with_train(batch_size=min(2, cell.train.batch_size)), seed=0)
            with self._span("build") as self.building:
                self.run = self._build(TrialContext(trial, host, device, ranks=ranks))
                self._assign_roles()
            self.batches = Batches(self.run.workload, cell.train)
            if self.run.trains and self.run.updater.steps_in_backward:
                for param in self.run.updater.params:
                    param.register_hook(lambda grad: self._assign("grad", [grad]))
            yield

    def step(self, batch_size: int) -> Span:
        """A training step, or for inference one call. Two micro-batches stand for more."""
        run, batch = self.run, self.batches.training(batch_size)
        count = min(2, self.cell.train.accumulation)
        run.cell = self.cell.with_train(batch_size=batch_size, accumulation=count)
        with self._span("data") as span:
            if run.trains:
                for treatment in run.treatments.values():
                    treatment.before_step(1)
                take_step(run, iter([self._loaded(batch) for _ in range(count)]), self._mark)
            else:
                data = run.place(self._loaded(batch).data)
                self.timeline.phase = "forward"
                forward_pass(run, data)
                del data
            self._assign_roles()
        return span

    def evaluation(self, batch_size: int) -> Span:
        run, workload = self.run, self.run.workload
        batch = self.batches.evaluation(batch_size) if run.trains else None
        # Schedule-free optimizers first refresh BatchNorm's statistics on training batches.
        again = partial(map, self._loaded, [self.batches.training(batch_size)])
        with self._span("evaluation") as span, torch.no_grad():
            if batch is not None:
                with patched(run.feed, "again", again), run.entering("evaluation_context"):
                    run.model.eval()
                    for function in [None, *filter(None, [workload.metrics])]:
                        with run.entering("forward_context"):
                            run.objective(run.place(self._loaded(batch).data), function)
                    run.model.train()
        return span

    def weights(self) -> list[Any]:
        return self.run.updater.weight_tensors() if self.run.trains else weights_of(self.run.model)

    def blocks(self, tensors: Any) -> set[Block]:
        return {self.fake.block(each) for each in plain_tensors(tensors) if each.is_cpu}

    def state_blocks(self) -> set[Block]:
        return self.blocks(self._state()) - self.blocks(self.weights())

    def paged_blocks(self) -> set[Block]:
        """bitsandbytes pages the moments of tensors that have at least 100,000 values."""
        optimizers = self.run.updater.optimizers() if self.run.trains else []
        moments: list[Tensor] = [
            state[key]
            for optimizer in optimizers
            if getattr(optimizer, "is_paged", False) and self.host.device == "cuda"
            for state in optimizer.state.values()
            for key in ("state1", "state2")
            if key in state and state[key].numel() >= 1e5
        ]
        return self.blocks(moments)

    def _state(self) -> list[Any]:
        return self.run.updater.state_tensors() if self.run.trains else []

    def _loaded(self, batch: MicroBatch) -> MicroBatch:
        """A CPU uses a batch where it lies, so each step needs a new one that it then frees."""
        if not self.fake.on_cpu:
            return replace(batch)
        return replace(batch, data=map_tensors(lambda _, x: x.to(DEVICE, copy=True), batch.data))

    def _build(self, context: TrialContext) -> Run:
        if Trait.TRAINS in self.cell.measure.traits:
            run = build.build(context)
            if isinstance(run.updater.optimizer, torch.optim.LBFGS):
                raise InvalidError(
                    "LBFGS keeps a history that grows with the iterations that it takes. Measure "
                    "it with `optlab run`."
                )
            return run
        run = build.start(context)
        run.objective.function = run.workload.predict or run.workload.loss
        build.apply(run, *build_order(last=Stage.FORWARD))
        build.dry_run(run)
        return run

    @contextmanager
    def _span(self, phase: str) -> Iterator[Span]:
        self.timeline.cut()
        self.timeline.phase = phase
        span = Span(list(self.timeline.live), self.timeline.events)
        with self.fake.running():
            yield span
            gc.collect(0)
        self.timeline.cut()

    def _mark(self, ended: str) -> None:
        timeline = self.timeline
        if ended == "data":
            self._before_forward = set(timeline.live)
        elif ended == "forward":
            left = [block for block in timeline.live if block not in self._before_forward]
            for block in left:
                block.role = "activation"
            self.activation_bytes = total(left)
        elif ended == "backward":
            self._assign("grad", self.run.updater.gradients())
            self.grad_bytes = self.run.updater.gradient_bytes()
        timeline.phase = _NEXT_PHASE.get(ended, timeline.phase)

    def _assign(self, role: str, tensors: Any) -> None:
        for block in self.blocks(tensors):
            block.role = role

    def _assign_roles(self) -> None:
        # Weights come last, since an optimizer's state may hold them too.
        for role, tensors in (("state", self._state()), ("weight", self.weights())):
            for block in self.blocks(tensors):
                block.role = role
                self.timeline.allocate(block)
