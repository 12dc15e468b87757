"""Resumable training: when to save a checkpoint, how to stop, and how to resume."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import torch

from optlab.data.inputs import changed, source_digest
from optlab.optim.regrouping import adopt_saved_groups
from optlab.worker.process.outcome import StoppedError, is_out_of_memory
from optlab.worker.process.recorder import TrialContext
from optlab.worker.train.build import build
from optlab.worker.train.checkpoint_files import CheckpointFiles, CheckpointState
from optlab.worker.train.checkpoint_state import (
    StepStart,
    capture,
    restore,
    restore_generators,
)
from optlab.worker.train.checkpoint_weights import exported_weights
from optlab.worker.train.loop import Progress, Training
from optlab.worker.train.run import Run


def measure_training(context: TrialContext) -> None:
    run = build(context)
    (ResumableTraining(run, context.folder) if context.folder else Training(run)).finish()


class ResumableTraining(Training):
    def __init__(self, run: Run, results: Path) -> None:
        super().__init__(run)
        self.files = CheckpointFiles(results, run.context.trial.id, run.ranks, run.recorder.notes)
        self.pause_every = self.settings.save_every
        self._saved_step = 0
        self._start = StepStart(run.device)
        # Only one rank sees the error, so the others would not save.
        self._saves_on_oom = self.settings.save_on_oom and run.ranks.size == 1

    def finish(self) -> None:
        try:
            super().finish()
        except FloatingPointError:  # it would only diverge again
            self.files.clear()
            self.files.tidy()
            raise
        if self.settings.keep_checkpoint:
            weights = exported_weights(self.run)
            if self.files.write(None, lambda: self._capture() | {"weights": weights}):
                kept = self.files.path(None).relative_to(self.files.folder.parents[1])
                self.recorder.details["checkpoint"] = kept.as_posix()
        else:
            self.files.clear()
        self.files.tidy()

    def train(self) -> None:
        self._resume()
        with self._handle_sigterm():
            try:
                super().train()
            except StoppedError as stop:
                raise StoppedError(f"{stop}{self._save_before_exit()}") from None
            except Exception as error:
                if self._saves_on_oom and is_out_of_memory(error) and not self.run.updating:
                    self._save_after_oom()
                raise

    def before_step(self) -> None:
        if self._saves_on_oom:
            self._start.note(self.progress.step)

    def paused(self) -> None:
        self._start.review()
        step = self.progress.step
        if self.pause_every and step % self.pause_every == 0 and step < self.settings.steps:
            self._save()

    @contextmanager
    def _handle_sigterm(self) -> Iterator[None]:
        """Inside this block, defer SIGTERM until a checkpoint is saved."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        if not (self.settings.save_on_interrupt and in_main_thread):
            yield
            return
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "asked_to_stop", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before or signal.SIG_DFL)

    def _save(self) -> None:
        if (step := self.progress.step) > self._saved_step:
            with self.footprint.meter.paused():
                if self.files.write(step, self._capture):
                    self._saved_step = step

    def _save_before_exit(self) -> str:
        self.run.context.saving()
        self._save()
        return f", with a checkpoint of step {self._saved_step}" if self._saved_step else ""

    def _save_after_oom(self) -> None:
        """The weights and the optimizer are as the last step left them."""
        run, step = self.run, self.progress.step
        run.model.zero_grad(set_to_none=True)
        self.read_steps()
        tracks = any(getattr(each, "track_running_stats", False) for each in run.model.modules())
        if tracks and self._start.before(step) and step > self._saved_step:
            self.recorder.notes.append(
                f"Step {step + 1} ran out of memory, and may count twice in BatchNorm's statistics."
            )
        self._save()

    def _capture(self) -> CheckpointState:
        with self.footprint.meter.paused():  # which reads the peak so far
            return capture(self.run, self._start.before(self.progress.step)) | {
                "progress": asdict(self.progress),
                "hardware": self._hardware(),
                "inputs": self.run.context.inputs.digests(),
                "source": source_digest(),
                "clock": self.clock.state_dict(),
                "memory": self.footprint.state_dict(),
            }

    def _resume(self) -> None:
        with self.footprint.meter.paused():
            if (state := self.files.read_latest()) is None:
                return
            edited = changed(state["inputs"], self.run.cell.search_path)
            if state.get("source", source_digest()) != source_digest():
                edited = "optlab's source"
            if edited := next(filter(None, self.run.ranks.gather(edited)), None):
                self.recorder.notes.append(f"{edited} changed after a checkpoint; it started over.")
                self.files.clear()
                return
            self.run.context.inputs.resume(state["inputs"])
            progress = Progress(**state["progress"])
            try:
                self._adopt_saved_groups(state)
                restore(self.run, state)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                raise RuntimeError(
                    f"{self.files.path(progress.step)} does not fit this trial ({error}). It is "
                    f"kept as {self.files.set_aside(progress.step)}, and --retry starts over."
                ) from error
        self.progress, self._saved_step = progress, progress.step
        self.footprint.load_state_dict(state["memory"])
        if not self.run.ranks.max([float(state["hardware"] != self._hardware())])[0]:
            self.clock.load_state_dict(state["clock"])
        else:
            self.recorder.notes.append(
                f"It moved to other hardware after step {progress.step}, and its speed is that of "
                "the later steps."
            )
        self.recorder.details.setdefault("resumed_at", []).append(progress.step)
        self.open_batches()
        restore_generators(self.run.device, state)
        self._start.review()

    def _adopt_saved_groups(self, state: CheckpointState) -> None:
        updater = self.run.updater
        if adopt_saved_groups(updater.optimizer, state["updater"]["optimizer"]):
            self.scheduler = updater.make_scheduler()
            self.recorder.notes.append(
                "It resumed a checkpoint from an optlab that chose other layers for Muon, and "
                "kept that choice."
            )

    def _hardware(self) -> str:
        return replace(self.run.context.host, threads=torch.get_num_threads()).hardware
