"""The training loop: untimed steps that measure memory, then timed blocks between evaluations."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from optlab.schema.result import Timing
from optlab.worker.meters.clock import Clock, seconds_of
from optlab.worker.process.outcome import StoppedError
from optlab.worker.train.batches import MicroBatch
from optlab.worker.train.evaluation import evaluate
from optlab.worker.train.footprint import Footprint, checksums, movement
from optlab.worker.train.prefetch import prefetched
from optlab.worker.train.run import Run
from optlab.worker.train.step import (
    MOST_SKIPS_IN_A_ROW,
    WATCHED_UPDATES,
    Pause,
    StepOutput,
    take_step,
)
from optlab.worker.train.updater import number
from optlab.worker.train.utilization import flop_figures

_BLOCK_SECONDS = 0.25
_LONGEST_BLOCK = 500
_CURVE_POINTS = 1000


@dataclass
class Progress:
    """A trial's progress. The lr and the position in the data follow from it."""

    step: int = 0
    updates: int = 0
    """The steps that no overflow skipped."""
    tokens: int = 0
    values: int = 0
    """In the batches of the last `counted_steps` steps: an older checkpoint has no count."""
    counted_steps: int = 0
    skips_in_a_row: int = 0
    warm_up_steps: int = 0
    """The warm-up steps so far, between the memory-profiled steps and the first timed one."""
    untimed_steps: int = 0
    untimed_seconds: float = 0.0


class Training:
    batches: Iterator[MicroBatch] | None = None
    pause_every: int | None = None
    """Steps after which `paused` must be called, besides the ends of other blocks."""
    asked_to_stop = False
    """A signal handler may set it. It is honoured between steps, by all ranks together."""

    def __init__(self, run: Run) -> None:
        self.run, self.recorder, self.settings = run, run.recorder, run.cell.train
        self.progress = Progress()
        self.scheduler = run.updater.make_scheduler()
        self.clock = Clock(run.device)
        self.footprint = Footprint(run)
        self.period = math.lcm(*(treatment.period for treatment in run.treatments.values()))
        steps = self.settings.steps
        self.eval_every = self.settings.eval_interval(steps)
        self._curve_every = math.ceil(steps / _CURVE_POINTS)
        self._inspect_every = max(10, steps // 50)
        self._unread: list[tuple[int, StepOutput, dict[str, Tensor | float]]] = []
        self._unread_updates: int | Tensor = 0

    def finish(self) -> None:
        run, recorder = self.run, self.recorder
        recorder.lr = recorder.lr or self.scheduler.peaks[0] or None
        if self.settings.schedule.warmup_steps(self.settings.steps) > self.settings.steps:
            recorder.notes.append("The warm-up outlasts the run, so lr never reaches its peak.")
        with self.footprint.meter.paused():
            before = checksums(run)
        try:
            self.train()
        except Exception:
            # Libraries raise all sorts of errors on NaN, and then divergence is the real cause.
            if run.ranks.size == 1:
                with suppress(RuntimeError):
                    self.read_steps()
            raise
        finally:
            self.batches = None  # which ends the loader's processes
            with suppress(RuntimeError):  # a failed device may answer nothing more
                self.record_costs()
        self._record_flops()
        self._check_final_loss()
        recorder.evidence.append(movement(run, before))
        for treatment in run.treatments.values():
            recorder.evidence += treatment.evidence()

    def train(self) -> None:
        self.open_batches()
        self._evaluate_if_due()
        self._timed_steps(self._untimed_steps())

    def open_batches(self) -> Iterator[MicroBatch]:
        if self.batches is None:
            self.batches = prefetched(self.run, self.progress.step)
        return self.batches

    def before_step(self) -> None:
        """A hook before each step, which may be timed."""

    def paused(self) -> None:
        """A hook between blocks, after any evaluation, with the clock stopped."""

    def _untimed_steps(self) -> float:
        """Profile memory, and warm this process up. Returns the last step's seconds."""
        progress, steps, wanted = self.progress, self.settings.steps, self.settings.untimed_steps
        seconds, taken = _BLOCK_SECONDS, 0
        while progress.step < steps:
            watched = progress.updates < WATCHED_UPDATES
            first_warm_up = progress.warm_up_steps < wanted - WATCHED_UPDATES
            if not watched:
                if taken >= wanted and not first_warm_up:
                    break
                if taken and progress.step == steps - 1 and not self.clock.steps:
                    break  # a very short run still gets one timed step
            self.before_step()
            if watched:
                with self.footprint.watching():
                    seconds = self._time_one(self.footprint.mark, None)
            else:
                # A resumed trial inspects the same steps that an uninterrupted one would.
                inspected = (first_warm_up and progress.step < steps - 1) or self._inspects_next()
                pause = self.footprint.meter.paused if inspected else None
                with self.footprint.watching_later(progress.updates, 1):
                    seconds = self._time_one(lambda phase: None, pause)
                progress.warm_up_steps += first_warm_up
            taken += 1
            progress.untimed_steps += 1
            progress.untimed_seconds += seconds
            self._between_blocks()
        return seconds

    def _time_one(self, mark: Callable[[str], None], inspect: Pause | None) -> float:
        return seconds_of(lambda: self._step(mark, inspect), self.run.device)

    def _timed_steps(self, seconds_a_step: float) -> None:
        [seconds_a_step] = self.run.ranks.max([seconds_a_step])
        length = max(1, min(_LONGEST_BLOCK, int(_BLOCK_SECONDS / seconds_a_step)))
        progress = self.progress
        for treatment in self.run.treatments.values():
            treatment.timing_starts()
        if progress.step < self.settings.steps:
            self.clock.keep_whole(self.period)
        while (first := progress.step) < self.settings.steps:
            limits = [length, self.settings.steps - first]
            limits += [each - first % each for each in (self.eval_every, self.pause_every) if each]
            if self.period > 1:
                limits.append(self.period - self.clock.steps % self.period)
            with self.footprint.watching_later(progress.updates, min(limits)):
                self._timed_block(min(limits))
            self._between_blocks()

    def _timed_block(self, steps: int) -> None:
        first = self.progress.step
        self.clock.start()
        for _ in range(steps):
            self.footprint.between_passes()
            self.before_step()
            self._step(self.clock.mark, self._paused_meters if self._inspects_next() else None)
            if self.asked_to_stop and self.run.ranks.size == 1:
                break
        self.clock.stop(self.progress.step - first)

    def _inspects_next(self) -> bool:
        return (self.progress.step + 1) % self._inspect_every == 0

    @contextmanager
    def _paused_meters(self) -> Iterator[None]:
        with self.clock.paused(), self.footprint.meter.paused():
            yield

    def _step(self, mark: Callable[[str], None], inspect: Pause | None) -> None:
        progress = self.progress
        if self.run.updater.scheduled:
            self.scheduler.prepare(progress.updates + self._unread_updates)
        treatments = self.run.treatments.values()
        for treatment in treatments:
            treatment.before_step(progress.step)
        step = take_step(self.run, self.open_batches(), mark, inspect)
        progress.step += 1
        self._unread_updates = self._unread_updates + step.applied
        points: dict[str, Tensor | float] = {}
        if progress.step % self._curve_every == 0 or inspect:
            if step.grad_norm is not None:
                points["grad_norm"] = step.grad_norm
            for treatment in treatments:
                points |= treatment.curves()
        self._unread.append((progress.step, step, points))
        self.run.updating = False

    def _between_blocks(self) -> None:
        self.read_steps()
        self.run.context.progress(self.progress.step, self.recorder.losses[-1])
        self._stop_if_asked()
        self._evaluate_if_due()
        self.paused()

    def _stop_if_asked(self) -> None:
        if self.run.ranks.max([float(self.asked_to_stop)])[0]:
            step = self.progress.step
            raise StoppedError(f"after step {step}" if step else "before its first step")

    def read_steps(self) -> None:
        """Fetch the last block's figures from the device, and stop if they show divergence."""
        unread, self._unread, progress = self._unread, [], self.progress
        if not unread:
            return
        progress.updates += int(self._unread_updates)
        self._unread_updates = 0
        losses = torch.stack([step.loss.float().reshape(()) for _, step, _ in unread]).tolist()
        for (at, step, points), loss in zip(unread, self.run.ranks.mean(losses), strict=True):
            self.recorder.losses.append(loss)
            progress.tokens += step.tokens
            progress.values += step.values
            progress.counted_steps += 1
            for name, value in points.items():
                self.recorder.point(name, at, number(value))
            skips = progress.skips_in_a_row = 0 if step.applied else progress.skips_in_a_row + 1
            if step.applied and not math.isfinite(loss):
                raise FloatingPointError(f"the loss was {loss} at step {at}")
            if skips >= MOST_SKIPS_IN_A_ROW:
                raise FloatingPointError(
                    f"the gradients overflowed in {skips} steps in a row, to step {at}"
                )

    def _evaluate_if_due(self) -> None:
        step = self.progress.step
        due = step % self.eval_every == 0 or step == self.settings.steps
        if not due or step in self.recorder.curves.get("val_loss", ()):
            return
        with self.footprint.evaluating(last=step == self.settings.steps):
            means = evaluate(self.run, self._between_validation_batches)
        loss = means.pop("loss")
        for name, value in {"loss": loss, **means}.items():
            self.recorder.point(f"val_{name}", step, value)
        if step and not math.isfinite(loss):
            raise FloatingPointError(f"the validation loss was {loss} at step {step}")
        if step == self.settings.steps:
            self.recorder.val_loss, self.recorder.metrics = loss, means

    def _between_validation_batches(self) -> None:
        self.footprint.between_passes()
        self.footprint.meter.next_batch()
        self._stop_if_asked()

    def _record_flops(self) -> None:
        progress, recorder = self.progress, self.recorder
        if recorder.timing is None:
            return
        footprint = self.footprint
        freed = max(footprint.grad_bytes or 0, footprint.meter.peaks.activation_bytes or 0)
        figures = flop_figures(self.run, progress.values / (progress.counted_steps or 1), freed)
        recorder.timing = recorder.timing.model_copy(update=figures)

    def _check_final_loss(self) -> None:
        curve = self.recorder.curves["val_loss"]
        first, last = curve[0], curve[self.progress.step]
        if last - first > 2 * max(abs(first), 0.1):
            raise FloatingPointError(f"the validation loss rose from {first:.4g} to {last:.4g}")

    def record_costs(self) -> None:
        settings, recorder, ranks = self.settings, self.recorder, self.run.ranks
        read = len(recorder.losses)
        recorder.timing = Timing(
            step_seconds=self.clock.step_seconds(self.period),
            samples_per_step=settings.batch_size * settings.accumulation * ranks.size,
            tokens_per_step=self.progress.tokens * ranks.size / read
            if self.progress.tokens
            else None,
            blocks=self.clock.blocks,
            untimed_steps=self.progress.untimed_steps,
            untimed_seconds=self.progress.untimed_seconds,
            shares=self.clock.shares(),
            **self.clock.host_figures(),
        )
        if self.run.updater.loss_scale() is not None:
            recorder.figures["skipped_steps"] = self.progress.step - self.progress.updates
        if 0 < self.clock.steps < self.period:
            recorder.notes.append(
                f"Its speed is not the long-run one: it has a cost that recurs every {self.period} "
                f"steps, and only {self.clock.steps} steps were timed."
            )
        recorder.memory = self.footprint.memory()
