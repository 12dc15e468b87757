"""The Slurm job of one trial, which runs it and stores its result."""

import os
import signal
import subprocess
from dataclasses import dataclass

from optlab.errors import InputError
from optlab.launch.launcher import Listener
from optlab.launch.local import LocalLauncher
from optlab.launch.provenance import drift
from optlab.launch.workers import Workers
from optlab.plan.rules import judge
from optlab.schema.result import Provenance, Result
from optlab.schema.trial import Trial
from optlab.store import ResultFolder

MOST_RESTARTS = 20
"""A trial that cannot advance within the time limit would otherwise be requeued for ever."""


def node_workers() -> Workers:
    """Workers that use the job's cores, not the node's, unless the user has set a number."""
    cores = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "1")
    return Workers({"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or cores})


@dataclass(frozen=True)
class TrialJob:
    trial: Trial
    folder: ResultFolder
    provenance: Provenance
    outdated: str | None

    def __call__(self) -> None:
        """SIGTERM means preemption, which Slurm requeues, or scancel. SIGUSR2 is the time limit."""
        received: list[int] = []

        def stop(number: int, _: object) -> None:
            received.append(number)
            if len(received) == 1:  # a second interrupt would cut the checkpoint short
                raise KeyboardInterrupt

        try:
            signal.signal(signal.SIGTERM, stop)
            signal.signal(signal.SIGUSR2, stop)
            with node_workers() as workers:
                self._run(workers)
        except KeyboardInterrupt:
            if received == [signal.SIGUSR2]:
                _requeue()
            raise SystemExit("Stopped before the trial's end.") from None
        except InputError as error:
            raise SystemExit(str(error)) from None

    def _run(self, workers: Workers) -> None:
        cell = self.trial.cell
        host = workers.host(cell.device)
        launcher = LocalLauncher(
            self.folder, host, self.provenance, Listener(), False, workers, cell.device
        )
        launcher.outdated[self.trial.id] = self.outdated
        if reason := drift(cell, host) or judge(cell, host).reason:
            launcher.refuse(Result(trial=self.trial, status="unavailable", reason=reason))
        else:
            launcher.launch([self.trial])


def _requeue() -> None:
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= MOST_RESTARTS:
        raise SystemExit(f"Out of time after {MOST_RESTARTS} restarts. Raise --time-limit.")
    # The last task of an array has the array's own id, which alone would requeue every task.
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    job = f"{array}_{task}" if array else os.environ["SLURM_JOB_ID"]
    subprocess.run(["scontrol", "requeue", job])
