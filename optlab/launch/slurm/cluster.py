"""Slurm access: submitit submits jobs, and squeue reports their state."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from optlab.errors import InputError
from optlab.launch.slurm.resources import Resources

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
