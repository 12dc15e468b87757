"""`measure: optimizer-step`: real training, in which only the update is timed and watched.

Synthetic gradients would mislead: d grows, bases converge and scales overflow only with real ones.
"""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import zip_longest

import torch

from optlab.worker.meters.clock import timing_of
from optlab.worker.meters.devices import Device
from optlab.worker.meters.memory import CpuMeter
from optlab.worker.meters.storage import plain_tensors, total_bytes
from optlab.worker.meters.throughput import copy_bytes_per_second
from optlab.worker.process.recorder import TrialContext
from optlab.worker.train.build import build
from optlab.worker.train.footprint import Footprint, checksum, checksums, movement
from optlab.worker.train.run import Run
from optlab.worker.train.step import MOST_SKIPS_IN_A_ROW, WATCHED_UPDATES, take_step
from optlab.worker.train.updater import Scheduler

_LONGEST_ADDED_PERIOD = 1000


def measure_optimizer_step(context: TrialContext) -> None:
    bandwidth = None
    with suppress(torch.OutOfMemoryError):  # Measured first, while the device is still empty.
        bandwidth = copy_bytes_per_second(context.device)
    StepAlone(build(context), bandwidth).finish()


class StepAlone:
    def __init__(self, run: Run, bandwidth: float | None) -> None:
        self.run, self.recorder, train = run, run.recorder, run.cell.train
        self.bandwidth = bandwidth
        self.device = Device(run.device)
        self.steps = self._whole_periods(train.steps)
        self.length = train.untimed_steps + self.steps
        self.scheduler = Scheduler(
            run.updater.optimizer, train.model_copy(update={"steps": self.length})
        )
        self.batches = run.feed.training()
        self.footprint = Footprint(run)
        self.attempts = self.updates = 0

    def finish(self) -> None:
        run, recorder, train = self.run, self.recorder, self.run.cell.train
        recorder.lr = recorder.lr or self.scheduler.peaks[0] or None
        with self.footprint.meter.paused():
            before = checksums(run)
        untimed = [self._update() for _ in range(train.untimed_steps)]
        for treatment in run.treatments.values():
            treatment.timing_starts()
        timed = [self._update() for _ in range(self.steps)]

        recorder.timing = timing_of(timed, untimed, samples=0)  # the step alone handles none
        recorder.memory = self.footprint.memory()
        self._record_figures(self._written_state_bytes(), sum(timed) / len(timed))
        recorder.evidence.append(movement(run, before))
        for treatment in run.treatments.values():
            recorder.evidence += treatment.evidence()

    def _whole_periods(self, steps: int) -> int:
        period = math.lcm(*(treatment.period for treatment in self.run.treatments.values()))
        recurs = f"it has a cost that recurs every {period} steps"
        if period > max(steps, _LONGEST_ADDED_PERIOD):
            self.recorder.notes.append(
                f"Its speed is not the long-run one: {recurs}, and only {steps} steps were timed."
            )
            return steps
        whole = period * math.ceil(steps / period)
        if whole > steps:
            self.recorder.notes.append(f"{whole} steps were timed, since {recurs}.")
        return whole

    def _update(self) -> float:
        """The seconds of the next update that is applied. A skipped one does far less work."""
        run = self.run
        watch = self.updates < WATCHED_UPDATES or self.footprint.may_differ(self.updates, 1)
        for _ in range(MOST_SKIPS_IN_A_ROW):
            if run.updater.scheduled:
                self.scheduler.prepare(min(self.updates, self.length - 1))
            for treatment in run.treatments.values():
                treatment.before_step(self.attempts)
            self.attempts += 1
            applied, loss, seconds = self._attempt(watch)
            if not applied:
                continue
            if not math.isfinite(loss):
                raise FloatingPointError(f"the loss was {loss} at step {self.attempts}")
            self.updates += 1
            if self.updates % math.ceil(self.steps / 20) == 0:
                share = min(1, self.updates / self.length)
                run.context.progress(int(share * run.cell.train.steps), loss)
            return seconds
        raise FloatingPointError(
            f"the gradients overflowed in {MOST_SKIPS_IN_A_ROW} steps in a row, "
            f"to step {self.attempts}"
        )

    def _attempt(self, watch: bool) -> tuple[bool, float, float]:
        run = self.run
        readings: list[float] = []
        passes_left = run.cell.train.accumulation

        def mark(phase: str) -> None:
            nonlocal passes_left
            passes_left -= phase == "backward"
            if passes_left:
                return
            if phase == "backward":
                stack.close()
                if watch:
                    stack.enter_context(self._watching_update())
            self.device.synchronize()
            readings.append(time.perf_counter())

        with ExitStack() as stack:
            stack.enter_context(self.footprint.meter.paused())
            if watch and not self.device.has_queue:
                # The CPU's allocator reports a release only if it saw the allocation.
                stack.enter_context(CpuMeter().watching(lambda: 0))
            step = take_step(run, self.batches, mark)
        return bool(step.applied), float(step.loss), readings[-1] - readings[0]

    @contextmanager
    def _watching_update(self) -> Iterator[None]:
        updater, footprint = self.run.updater, self.footprint
        footprint.grad_bytes = updater.gradient_bytes()
        resident = [updater.weight_tensors(), updater.state_tensors(), updater.gradients()]
        resident_bytes = total_bytes(resident)
        del resident  # or the step could not free the gradients
        with footprint.meter.watching(lambda: resident_bytes):
            yield

    def _state_checksums(self) -> list[int]:
        with self.footprint.meter.paused():
            return list(map(checksum, plain_tensors(self.run.updater.state_tensors())))

    def _written_state_bytes(self) -> int:
        """Some state is only read, such as GaLore's bases and Prodigy's starting point.

        It takes one more update after the timed ones: a checksum pulls paged state to the host.
        """
        before = self._state_checksums()
        self._update()
        tensors = plain_tensors(self.run.updater.state_tensors())
        sums = zip_longest(tensors, self._state_checksums(), before)
        return total_bytes(each for each, new, old in sums if new != old)

    def _record_figures(self, written_state: int, seconds: float) -> None:
        """Bytes moved are the least that any implementation could move, not what this one does."""
        updater, memory = self.run.updater, self.recorder.memory
        assert memory is not None
        trained = updater.trained_tensors()
        # A weight that has a master copy is written, and never read.
        copied = bool(updater.master_weights())
        read_weights = [each for each in trained if not (copied and each.element_size() < 4)]
        state = memory.state_bytes or 0
        read = (memory.grad_bytes or 0) + total_bytes(read_weights) + state
        moved = read + total_bytes(trained) + min(written_state, state)
        figures = self.recorder.figures
        figures["bytes_per_parameter"] = state / (memory.trainable_parameters or 1)
        figures["moved_bytes"] = moved
        if updater.loss_scale() is not None:
            figures["skipped_steps"] = self.attempts - self.updates
        if self.bandwidth is None:
            self.recorder.notes.append("The device has too little memory to time a large copy.")
            return
        share = moved / seconds / self.bandwidth
        figures |= {"copy_bytes_per_second": self.bandwidth, "bandwidth_share": share}
        if share > 1:
            self.recorder.notes.append(
                "It moves bytes faster than a large copy does, as when its tensors fit in a cache."
            )
