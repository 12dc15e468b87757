"""Slurm access through submitit and squeue, and the ledger that prevents duplicate jobs."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field

from optlab.catalog.host import Host
from optlab.errors import InputError
from optlab.launch.slurm.resources import Resources
from optlab.store import ResultFolder
from optlab.store.formats import DamagedFileError, read_stored

LARGEST_ARRAY = 1000
"""Slurm's default MaxArraySize allows no more."""
_PREEMPTED = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
_ENDED = (*_PREEMPTED, "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "OUT_OF_MEMORY", "TIMEOUT")


@dataclass(frozen=True)
class JobState:
    name: str = "ENDED"
    """The default is for jobs that squeue has dropped, which it does minutes after they end."""
    reason: str = ""

    @property
    def live(self) -> bool:
        return self.name not in (*_ENDED, "ENDED")

    @property
    def preempted(self) -> bool:
        """The job was preempted or its node failed, and Slurm did not requeue it."""
        return self.name in _PREEMPTED


@dataclass(frozen=True)
class Cluster:
    folder: Path
    """Absolute. It holds the jobs' scripts and logs."""
    job_name: str
    resources: Resources

    def check(self) -> None:
        if importlib.util.find_spec("submitit") is None:
            raise InputError(
                "--launcher slurm needs submitit, which is not installed. "
                "Run: pip install 'torch-optlab[slurm]'"
            )
        if absent := [name for name in ("sbatch", "squeue", "srun") if not shutil.which(name)]:
            raise InputError(
                f"--launcher slurm: {absent[0]} is not on PATH. Run this on a login node, "
                "or use --shard with another scheduler."
            )
        if re.search(r"[%\\\x00-\x1f]", str(self.folder)):
            raise InputError(
                f"{self.folder.parent}: Slurm cannot keep logs under a path with %, a backslash "
                "or a control character. Choose another folder with --out."
            )

    def submit(self, jobs: Sequence[Callable[[], None]], after: Sequence[str] = ()) -> list[str]:
        """Submit one job array and return its job ids. It starts once all of `after` have ended."""
        import submitit
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        # With no srun and with exec, our process is the batch shell. It alone gets the B: signal,
        # which would otherwise kill the trial before it could save.
        executor = submitit.SlurmExecutor(self.folder, python=f"exec {shlex.quote(sys.executable)}")
        flags = {"signal": f"B:USR2@{min(120, self.resources.minutes * 15)}"}
        if after:
            arrays = sorted({job.partition("_")[0] for job in after})
            flags["dependency"] = ":".join(["afterany", *arrays])
        requeue = {} if "no-requeue" in self.resources.flags else {"requeue": True}
        executor.update_parameters(
            job_name=self.job_name,
            time=self.resources.minutes,
            use_srun=False,
            stderr_to_stdout=True,
            wckey=None,
            array_parallelism=LARGEST_ARRAY,
            additional_parameters=requeue | self.resources.flags | flags,
        )
        try:
            return [job.job_id for job in executor.submit_array(jobs)]
        except (FailedJobError, FailedSubmissionError) as error:
            raise InputError(f"Slurm refused the job: {error}") from None

    def states(self) -> dict[str, JobState]:
        """The states of this user's optlab jobs. submitit would need sacct, which may be absent."""
        command = ["squeue", "--me", "--all", "--array", "--noheader", "--states=all"]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
        for pause in (1, 5, 0):  # a busy controller drops requests
            done = subprocess.run(
                [*command, "--format=%i|%T|%r|%j"],
                env=environment,
                capture_output=True,
                errors="replace",
                text=True,
            )
            if done.returncode == 0:
                rows = re.findall(r"(?m)^([\d_]+)\|(\w+)\|(.*)\|optlab-", done.stdout)
                return {job: JobState(state, reason) for job, state, reason in rows}
            time.sleep(pause)
        raise InputError(
            f"squeue failed: {done.stderr.strip()}\n"
            "Submitted jobs go on, and the same command finds them again."
        )

    def cancel(self, job: str) -> None:
        subprocess.run(["scancel", job], capture_output=True)

    def log_path(self, job: str) -> Path:
        return self.folder / f"{job}_0_log.out"

    def log(self, job: str) -> str:
        """The tail of a job's log."""
        with suppress(OSError):
            return self.log_path(job).read_text(errors="replace")[-4096:]
        return ""


class Submission(BaseModel):
    job: str
    outdated: str | None
    """The stamp of the result that was stored when the job was submitted."""
    runs: set[str] = Field(default_factory=set)
    """The runs for which this job is the trial's one attempt."""


class JobLedger(BaseModel):
    format: int = 1
    trials: dict[str, Submission] = Field(default_factory=dict)
    planners: dict[str, str] = Field(default_factory=dict)
    """For each run, the planning job that will continue it."""
    hosts: dict[str, Host] = Field(default_factory=dict)
    """The probed compute node, for each set of resources and libraries."""


@contextmanager
def open_ledger(folder: ResultFolder, warn: Callable[[str], None]) -> Iterator[JobLedger]:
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


def _read(path: Path) -> JobLedger:
    try:
        return read_stored(path, JobLedger) if path.exists() else JobLedger()
    except DamagedFileError as error:
        raise InputError(f"{error}. Cancel the folder's jobs, and delete this file.") from None
