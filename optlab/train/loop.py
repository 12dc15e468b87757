"""The training loop: untimed steps that measure memory, then timed blocks between evaluations."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from optlab.measure.clock import Clock, seconds_of
from optlab.measure.recorder import TrialContext
from optlab.spec.result import Timing
from optlab.train.batches import training_batches
from optlab.train.build import build
from optlab.train.evaluation import evaluate
from optlab.train.footprint import Footprint, checksums, movement
from optlab.train.run import Run
from optlab.train.step import Pause, Step, take_step
from optlab.train.updater import number

_WATCHED_UPDATES = 2
"""State first appears in the first update, so the peak needs a second."""
_BLOCK_SECONDS = 0.25
_LONGEST_BLOCK = 500
_CURVE_POINTS = 1000
_MOST_SKIPS_IN_A_ROW = 50


def measure_training(context: TrialContext) -> None:
    Training(build(context)).finish()


class Training:
    def __init__(self, run: Run) -> None:
        self.run, self.recorder, self.settings = run, run.recorder, run.cell.train
        self.step = self.updates = self.tokens = self.skips_in_a_row = 0
        self.untimed_steps, self.untimed_seconds = 0, 0.0
        self.scheduler = run.updater.make_scheduler()
        self.batches = training_batches(
            run.workload, self.settings, run.context.trial.seed, run.ranks
        )
        self.clock = Clock(run.device)
        self.footprint = Footprint(run)
        self.period = math.lcm(*(treatment.period for treatment in run.treatments.values()))
        steps, every = self.settings.steps, self.settings.eval_every
        self.eval_every = math.ceil(steps / 5) if every is None else every or steps
        self._curve_every = math.ceil(steps / _CURVE_POINTS)
        self._inspect_every = max(10, steps // 50)
        self._unread: list[tuple[int, Step, dict[str, Tensor | float]]] = []

    def finish(self) -> None:
        run, recorder = self.run, self.recorder
        recorder.lr = self.scheduler.peaks[0] or None
        with self.footprint.meter.looking_away():
            before = checksums(run)
        try:
            self._evaluate()
            self._timed_steps(self._untimed_steps())
        except Exception:
            # Libraries raise all sorts of errors on NaN, and then divergence is the truer cause.
            if run.ranks.size == 1:
                with suppress(RuntimeError):
                    self._read_steps()
            raise
        finally:
            with suppress(RuntimeError):  # a failed device may answer nothing more
                self._record_costs()
        self._check_final_loss()
        recorder.evidence.append(movement(run, before))
        for treatment in run.treatments.values():
            recorder.evidence += treatment.evidence()

    def _untimed_steps(self) -> float:
        """Warm up, and watch the allocator. Returns the seconds that the last step took."""
        steps, seconds = self.settings.steps, 0.0
        plain_steps = self.settings.untimed_steps - _WATCHED_UPDATES
        while self.step < steps and (self.updates < _WATCHED_UPDATES or plain_steps > 0):
            if self.updates < _WATCHED_UPDATES:
                with self.footprint.watching():
                    seconds = self._time_one(self.footprint.mark, None)
            elif self.step == steps - 1:
                break  # a very short run still gets one timed step
            else:
                plain_steps -= 1
                seconds = self._time_one(lambda phase: None, self.footprint.meter.looking_away)
            self.untimed_steps += 1
            self.untimed_seconds += seconds
            self._between_blocks()
        return seconds

    def _time_one(self, mark: Callable[[str], None], inspect: Pause | None) -> float:
        return seconds_of(lambda: self._step(mark, inspect), self.run.device)

    def _timed_steps(self, seconds_a_step: float) -> None:
        [seconds_a_step] = self.run.ranks.max([seconds_a_step])
        length = max(1, min(_LONGEST_BLOCK, int(_BLOCK_SECONDS / seconds_a_step)))
        for treatment in self.run.treatments.values():
            treatment.timing_starts()
        while self.step < self.settings.steps:
            limits = [length, self.settings.steps - self.step]
            limits.append(self.eval_every - self.step % self.eval_every)
            if self.period > 1:
                limits.append(self.period - self.clock.steps % self.period)
            self.clock.start()
            for _ in range(min(limits)):
                inspected = (self.step + 1) % self._inspect_every == 0
                self._step(self.clock.mark, self._aside if inspected else None)
            self.clock.stop(min(limits))
            self._between_blocks()

    @contextmanager
    def _aside(self) -> Iterator[None]:
        with self.clock.paused(), self.footprint.meter.looking_away():
            yield

    def _step(self, mark: Callable[[str], None], inspect: Pause | None) -> None:
        if self.run.updater.scheduled:
            self.scheduler.prepare(self.updates)
        treatments = self.run.treatments.values()
        for treatment in treatments:
            treatment.before_step(self.step)
        step = take_step(self.run, self.batches, mark, inspect)
        self.step += 1
        self.updates += step.applied
        points: dict[str, Tensor | float] = {}
        if self.step % self._curve_every == 0 or inspect:
            if step.grad_norm is not None:
                points["grad_norm"] = step.grad_norm
            for treatment in treatments:
                points |= treatment.curves()
        self._unread.append((self.step, step, points))

    def _between_blocks(self) -> None:
        self._read_steps()
        self.run.context.progress(self.step, self.recorder.losses[-1])
        if self.step % self.eval_every == 0 or self.step == self.settings.steps:
            self._evaluate()

    def _read_steps(self) -> None:
        """Fetch the last block's figures from the device, and stop if they show divergence."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        losses = torch.stack([step.loss.float().reshape(()) for _, step, _ in unread]).tolist()
        for (at, step, points), loss in zip(unread, self.run.ranks.mean(losses), strict=True):
            self.recorder.losses.append(loss)
            self.tokens += step.tokens
            for name, value in points.items():
                self.recorder.point(name, at, number(value))
            self.skips_in_a_row = 0 if step.applied else self.skips_in_a_row + 1
            if step.applied and not math.isfinite(loss):
                raise FloatingPointError(f"the loss was {loss} at step {at}")
            if self.skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
                raise FloatingPointError(
                    f"the gradients overflowed in {self.skips_in_a_row} steps in a row, to step {at}"
                )

    def _evaluate(self) -> None:
        with self.footprint.meter.looking_away():
            means = evaluate(self.run)
        loss = means.pop("loss")
        for name, value in {"loss": loss, **means}.items():
            self.recorder.point(f"val_{name}", self.step, value)
        if self.step and not math.isfinite(loss):
            raise FloatingPointError(f"the validation loss was {loss} at step {self.step}")
        if self.step == self.settings.steps:
            self.recorder.val_loss, self.recorder.metrics = loss, means

    def _check_final_loss(self) -> None:
        curve = self.recorder.curves["val_loss"]
        first, last = curve[0], curve[self.step]
        if last - first > 2 * max(abs(first), 0.1):
            raise FloatingPointError(f"the validation loss rose from {first:.4g} to {last:.4g}")

    def _record_costs(self) -> None:
        settings, recorder, ranks = self.settings, self.recorder, self.run.ranks
        read = len(recorder.losses)
        recorder.timing = Timing(
            step_seconds=self.clock.step_seconds(self.period),
            samples_per_step=settings.batch_size * settings.accumulation * ranks.size,
            tokens_per_step=self.tokens * ranks.size / read if self.tokens else None,
            blocks=self.clock.blocks,
            untimed_steps=self.untimed_steps,
            untimed_seconds=self.untimed_seconds,
            shares=self.clock.shares(),
        )
        if self.run.updater.loss_scale() is not None:
            recorder.figures["skipped_steps"] = self.step - self.updates
        if 0 < self.clock.steps < self.period:
            recorder.notes.append(
                f"Its speed is not the long-run one: it has a cost that recurs every {self.period} "
                f"steps, and only {self.clock.steps} steps were timed."
            )
        recorder.memory = self.footprint.memory()
