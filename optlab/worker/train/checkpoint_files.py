"""A trial's checkpoints on disk: one file for each rank, written atomically."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from optlab.files import replacing
from optlab.nn.weights import FORMAT, FORMAT_KEY, DamagedCheckpointError, load_file
from optlab.worker.process.ranks import Ranks

CheckpointState = dict[str, Any]
_REQUIRED_KEYS = {
    "model": (),
    "updater": (),
    "treatments": (),
    "hardware": (),
    "inputs": (),
    "progress": ("step", "updates", "tokens", "skips_in_a_row", "warm_up_steps"),
    "random": ("torch", "python", "numpy"),
    "recorder": ("losses", "curves", "figures", "notes", "details"),
    "clock": ("blocks", "phases"),
    "memory": ("grad_bytes", "peak_bytes", "reserved_bytes", "activation_bytes"),
}
"""The keys that resuming needs, each with its required inner keys."""


def _require_keys(state: CheckpointState) -> None:
    for key, inner in _REQUIRED_KEYS.items():
        if key not in state:
            raise DamagedCheckpointError(f"it lacks {key}")
        for name in inner:
            if not isinstance(state[key], dict) or name not in state[key]:
                raise DamagedCheckpointError(f"it lacks {key}.{name}")


class CheckpointFiles:
    """Every rank must make the same calls. A checkpoint is deleted once all have a later one."""

    def __init__(self, results: Path, trial_id: str, ranks: Ranks, notes: list[str]) -> None:
        self.folder = results / "checkpoints" / trial_id
        self._id, self._ranks, self._notes = trial_id, ranks, notes

    def path(self, step: int | None) -> Path:
        """This rank's file for a step, or with None for the finished trial."""
        name = "final" if step is None else f"step-{step}"
        return self.folder / f"{name}.rank-{self._ranks.rank}.pt"

    def write(self, step: int | None, capture: Callable[[], CheckpointState]) -> bool:
        """Whether every rank wrote its file. A failure is noted, and training can go on."""
        path, failed = self.path(step), False
        try:
            state = {FORMAT_KEY: FORMAT, "trial": self._id, **capture()}
            with replacing(path) as temporary:
                with temporary.open("wb") as file:
                    torch.save(state, file)
                if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(temporary):
                    raise TypeError(f"its state holds {unsafe[0]}, which weights_only refuses")
        except Exception as error:  # a full disk, or a user's state that cannot be pickled
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            self._warn(f"No checkpoint could be saved in {self._shown(self.folder)}: {cause}.")
            failed = True
        if self._any(failed):
            self._remove([path])
            return False
        self.clear(but=step)
        return True

    def read_latest(self) -> CheckpointState | None:
        """The latest checkpoint that is valid on every rank."""
        steps = set(self._steps())
        while (step := int(self._ranks.max([float(max(steps, default=-1))])[0])) >= 0:
            state = self._read(step) if step in steps else None
            if not self._any(state is None):
                return state
            steps.discard(step)
        return None

    def set_aside(self, step: int) -> str:
        """Rename a file so that it is not read again, and return its new name."""
        aside = self.path(step).with_suffix(".damaged")
        with suppress(OSError):
            self.path(step).replace(aside)
        return aside.name

    def clear(self, but: int | None = None) -> None:
        """Remove the step checkpoints, and temporary files left by a killed save."""
        self._remove([self.path(step) for step in self._steps() if step != but])
        if self._ranks.rank == 0:
            self._remove(list(self.folder.glob(".*.tmp")))

    def tidy(self) -> None:
        """Remove the trial's folder if it is empty."""
        with suppress(OSError):
            self.folder.rmdir()

    def _steps(self) -> list[int]:
        pattern = re.compile(rf"step-(\d+)\.rank-{self._ranks.rank}\.pt")
        found = (pattern.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return [int(match[1]) for match in found if match]

    def _read(self, step: int) -> CheckpointState | None:
        try:
            state = load_file(self.path(step))
            if not isinstance(state, dict) or FORMAT_KEY not in state:
                raise DamagedCheckpointError("it is not an optlab checkpoint")
            if state.get("trial") != self._id:
                raise DamagedCheckpointError("it belongs to another trial")
            _require_keys(state)
        except DamagedCheckpointError as error:
            self._warn(
                f"The checkpoint {self._shown(self.path(step))} is damaged ({error}), so the trial "
                f"did not resume from it. It is kept as {self.set_aside(step)}."
            )
            return None
        return state

    def _any(self, fact: bool) -> bool:
        return self._ranks.max([float(fact)])[0] > 0

    def _shown(self, path: Path) -> Path:
        return path.relative_to(self.folder.parents[1])

    def _warn(self, message: str) -> None:
        if message not in self._notes:
            self._notes.append(message)
            print(message, file=sys.stderr)

    @staticmethod
    def _remove(paths: list[Path]) -> None:
        for path in paths:
            with suppress(OSError):
                path.unlink()
