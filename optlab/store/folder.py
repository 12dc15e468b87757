"""A results folder: `runs/` records what was requested, and `trials/` holds the results."""

import errno
import inspect
import os
import re
import unicodedata
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from optlab.errors import InputError
from optlab.files import cache_folder, is_full_disk, replacing, write_text
from optlab.schema.result import Result, RunRecord
from optlab.schema.trial import Trial, digest
from optlab.store.formats import DamagedFileError, File, read_stored

Warn = Callable[[str], None]

_MOST_ROOM_BYTES = 1 << 26
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
# Without flock, newer filelocks would use a marker file, which outlives a killed run's node.
_LOCK_OPTIONS: dict[str, Any] = (
    {"fallback_to_soft": False}
    if "fallback_to_soft" in inspect.signature(FileLock.__init__).parameters
    else {}
)


def slug(text: str) -> str:
    """A string made safe for use in a file name."""
    words = re.sub(r"\W+", "-", unicodedata.normalize("NFC", text).lower()).strip("-")
    short = words[:60].encode()[:180].decode(errors="ignore")  # a name has 255 bytes
    return os.fsdecode(short.encode()) or "suite"  # the same bytes under any locale


@dataclass(frozen=True)
class ResultFolder:
    """Files are named by id and written atomically, so folders can be merged by copying."""

    path: Path

    def prepare(self) -> None:
        """Check that the folder is writable, and recover results that could not be saved."""
        self.runs(lambda damaged: None)  # which refuses a newer format
        trials = self.path / "trials"
        probe = trials / f".{uuid.uuid4().hex}.probe"
        self.write(probe, "")
        probe.unlink()
        with self._writing():  # by which a workload's folder listing knows to leave it out
            (self.path / "runs").mkdir(exist_ok=True)
        for kept in _unsaved(trials):
            path = trials / kept.name
            with self._writing(), suppress(FileNotFoundError):  # another run has taken it
                if not path.exists() or path.stat().st_mtime < kept.stat().st_mtime:
                    with replacing(path) as temporary:
                        temporary.write_bytes(kept.read_bytes())
                kept.unlink()

    @contextmanager
    def claim(self, name: str, warn: Warn, *, wait: bool = False) -> Iterator[bool]:
        """Try to lock a trial's id, or another name, for the block. Yields whether that succeeded.

        This is an flock and not a marker file, so it is released when the process is killed, and is
        not copied with the folder.
        """
        lock = FileLock(self.path / ".claims" / f"{name}.lock", **_LOCK_OPTIONS)
        held = True
        try:
            lock.acquire(timeout=-1 if wait else 0)
        except Timeout:
            held = False
        except (OSError, NotImplementedError) as error:
            if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
                raise InputError(f"{lock.lock_file}: cannot be locked: {error.strerror}") from None
            warn(
                f"{self.path}: its file system has no locks, so runs that share it may "
                "repeat trials."
            )
        try:
            yield held
        finally:
            lock.release()

    def result_path(self, trial: Trial) -> Path:
        return self.path / "trials" / f"{trial.id}.json"

    @contextmanager
    def reserve_space(self, trial: Trial) -> Iterator[None]:
        """Reserve disk space for a trial's result, in case the disk fills up during training."""
        steps, room = trial.cell.train.steps, self._room_path(trial)
        # The log and the settings, a loss for each step, and some curves of 1,000 points at most.
        size = (1 << 16) + 24 * steps + 256 * min(steps, 1000)
        with self._writing(), replacing(room) as temporary:
            # Random, because a file system that compresses would store zeros in no space.
            temporary.write_bytes(os.urandom(min(size, _MOST_ROOM_BYTES)))
        try:
            yield
        finally:
            with suppress(OSError):
                room.unlink()

    def _room_path(self, trial: Trial) -> Path:
        return self.path / "trials" / f".{trial.id}.room"

    def write_result(self, result: Result) -> None:
        path, text = self.result_path(result.trial), result.model_dump_json()
        try:
            with replacing(path) as temporary:
                with suppress(FileNotFoundError):
                    self._room_path(result.trial).replace(temporary)
                temporary.touch()
                with temporary.open("rb+") as file:  # overwrite the reserved space in place
                    file.write(text.encode())
                    file.truncate()
        except OSError as error:
            message = self._unwritable(error)
            if result.status == "ok" and (kept := _keep_unsaved(path, text)):
                message += f" The last result waits in {kept} for the next run in this folder."
            raise InputError(message) from None

    def read_result(self, trial: Trial, warn: Warn) -> Result | None:
        """A trial's stored result. A corrupt file is reported, renamed and treated as missing."""
        path = self.result_path(trial)
        if not path.exists():
            return None
        try:
            if (result := read_stored(path, Result)).trial.id != trial.id:
                raise DamagedFileError(f"{path}: holds the result of another trial")
            return result
        except DamagedFileError as error:
            aside = path.with_suffix(".damaged")
            warn(f"{error}. It is kept as {aside.name}, and the trial runs again.")
            with self._writing(), suppress(FileNotFoundError):  # another run has moved it
                path.replace(aside)
            return None

    def run_path(self, run: RunRecord) -> Path:
        name = f"{slug(run.name)}-{digest(run.suite | {'on': run.cells[0].device})}.json"
        return self.path / "runs" / name

    def write_run(self, run: RunRecord) -> None:
        """Record a run. Repeating one replaces its record, which makes it the latest again."""
        self.write(self.run_path(run), run.model_dump_json())

    def runs(self, warn: Warn) -> list[RunRecord]:
        """The recorded runs, the latest first."""
        return list(self.runs_by_path(warn).values())

    def runs_by_path(self, warn: Warn) -> dict[Path, RunRecord]:
        runs = self._read_all("runs", RunRecord, warn)
        return dict(sorted(runs, key=lambda found: found[1].started_at, reverse=True))

    def results(self, warn: Warn) -> Iterator[Result]:
        """Every result, lazily. A corrupt file is reported and skipped."""
        return (result for _, result in self._read_all("trials", Result, warn))

    def _read_all(
        self, subfolder: str, kind: type[File], warn: Warn
    ) -> Iterator[tuple[Path, File]]:
        for path in sorted((self.path / subfolder).glob("[!.]*.json")):
            try:
                yield path, read_stored(path, kind)
            except DamagedFileError as error:
                warn(f"{error}. It is left out.")

    def write(self, path: Path, text: str) -> None:
        """Write one of the folder's files atomically."""
        with self._writing():
            write_text(path, text)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(self._unwritable(error)) from None

    def _unwritable(self, error: OSError) -> str:
        remedy = "make room" if is_full_disk(error) else "make it writable"
        return (
            f"{self.path}: results cannot be written there: {error.strerror}. "
            f"Finished trials are kept; {remedy} or choose another folder with --out."
        )


def _keep_unsaved(path: Path, text: str) -> Path | None:
    """Save a result that its folder could not take in the cache. Returns its path, or None."""
    kept = _unsaved_folder(path.parent) / path.name
    try:
        write_text(kept, text)
    except OSError:
        return None
    return kept


def _unsaved(folder: Path) -> Iterator[Path]:
    """The cached results that could not be written to this folder."""
    place = _unsaved_folder(folder)
    return place.glob("[!.]*.json") if os.path.isdir(place) else iter(())


def _unsaved_folder(folder: Path) -> Path:
    return cache_folder() / "unsaved" / digest(os.path.realpath(folder))
