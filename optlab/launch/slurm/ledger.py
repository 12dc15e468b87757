"""The record of jobs submitted for a folder, which prevents duplicate submissions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, Field

from optlab.catalog.host import Host
from optlab.errors import InputError
from optlab.store import ResultFolder
from optlab.store.formats import DamagedFileError, read_stored


class Submission(BaseModel):
    job: str
    outdated: str | None
    """The stamp of the result that was stored when the job was submitted."""
    runs: set[str] = Field(default_factory=set)
    """The runs for which this job is the trial's one attempt."""


class Ledger(BaseModel):
    format: int = 1
    trials: dict[str, Submission] = Field(default_factory=dict)
    planners: dict[str, str] = Field(default_factory=dict)
    """For each run, the planning job that will continue it."""
    hosts: dict[str, Host] = Field(default_factory=dict)
    """The probed compute node, for each set of resources and libraries."""


@contextmanager
def open_ledger(folder: ResultFolder, warn: Callable[[str], None]) -> Iterator[Ledger]:
    """Open the ledger under a lock. Changes are saved even if the block raises."""
    path = folder.path / "slurm" / "ledger.json"
    with folder.claim("slurm", warn, wait=True):
        ledger = _read(path)
        before = ledger.model_copy(deep=True)
        try:
            yield ledger
        finally:
            if ledger != before:
                folder.write(path, ledger.model_dump_json())


def _read(path: Path) -> Ledger:
    try:
        return read_stored(path, Ledger) if path.exists() else Ledger()
    except DamagedFileError as error:
        raise InputError(f"{error}. Cancel the folder's jobs, and delete this file.") from None
