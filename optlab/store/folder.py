"""A folder of results: `runs/` says what was asked for, and `trials/` holds what came of it."""

import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from optlab.errors import InputError
from optlab.files import write_text
from optlab.spec.result import Result, RunRecord
from optlab.spec.trial import Trial, digest
from optlab.store.claims import claim
from optlab.store.formats import DamagedFileError, File, read_stored

Warn = Callable[[str], None]


def slug(text: str) -> str:
    """Users' text as part of a file name."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60] or "suite"


@dataclass(frozen=True)
class ResultFolder:
    """Files are named by ids and renamed into place, so folders merge by copying."""

    path: Path

    def prepare(self) -> None:
        """Create the folder, and find out before anything trains whether it can be written."""
        probe = self.path / "trials" / f".{uuid.uuid4().hex}.probe"
        self.write(probe, "")
        probe.unlink()

    def claim(self, name: str, warn: Warn, *, wait: bool = False) -> AbstractContextManager[bool]:
        """Whether this run holds a trial's id, or another name, for the length of the block."""
        return claim(self.path, name, warn, wait=wait)

    def result_path(self, trial: Trial) -> Path:
        return self.path / "trials" / f"{trial.id}.json"

    def write_result(self, result: Result) -> None:
        self.write(self.result_path(result.trial), result.model_dump_json())

    def read_result(self, trial: Trial, warn: Warn) -> Result | None:
        """A trial's stored result. A damaged one is named, set aside and counts as missing."""
        path = self.result_path(trial)
        if not path.exists():
            return None
        try:
            return read_stored(path, Result)
        except DamagedFileError as error:
            aside = path.with_suffix(".damaged")
            warn(f"{error}. It is kept as {aside.name}, and the trial runs again.")
            with suppress(FileNotFoundError):  # another run has moved it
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
        runs = self._read_all("runs", RunRecord, warn)
        return sorted(runs, key=lambda run: run.started_at, reverse=True)

    def results(self, warn: Warn) -> Iterator[Result]:
        """Every result, one at a time. A damaged file is named, and does not hide the others."""
        return self._read_all("trials", Result, warn)

    def _read_all(self, subfolder: str, kind: type[File], warn: Warn) -> Iterator[File]:
        for path in sorted((self.path / subfolder).glob("[!.]*.json")):
            try:
                yield read_stored(path, kind)
            except DamagedFileError as error:
                warn(f"{error}. It is left out.")

    def write(self, path: Path, text: str) -> None:
        """Write one of the folder's files, whole or not at all."""
        try:
            write_text(path, text)
        except OSError as error:
            raise InputError(
                f"{self.path}: results cannot be written there: {error.strerror}. "
                "Finished trials are kept; make room or choose another folder with --out."
            ) from None
