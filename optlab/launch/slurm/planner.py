"""Running a suite's rounds on Slurm, even after the user logs out.

No job idles while others train. Each round is followed by a short planning job, which replays the
suite over the stored results, submits the first round that is missing, and queues its successor.
The user's command does the same but waits, and the ledger keeps the two from doing anything twice.
The first planning job also probes a compute node.
"""

import dataclasses
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata

from optlab import __version__
from optlab.catalog.host import Host
from optlab.errors import InputError
from optlab.launch.launcher import Launcher, Listener
from optlab.launch.slurm.cluster import Cluster, JobLedger, JobState, open_ledger
from optlab.launch.slurm.launcher import RoundQueued, SlurmLauncher, explain_wait, polls
from optlab.launch.slurm.trial_job import node_workers
from optlab.schema.result import Provenance, Result
from optlab.schema.trial import digest
from optlab.store import ResultFolder

_CLUSTER_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


@dataclass(frozen=True)
class Planner:
    suite_id: str
    complete: Callable[[Launcher], list[Result]]
    """Runs the suite's rounds through a launcher."""
    when_done: Callable[[], object]
    """What a planning job does once no round is left."""
    folder: ResultFolder
    cluster: Cluster
    device: str
    provenance: Provenance
    retry: bool

    def run_and_wait(self, listener: Listener, say: Callable[[str], None]) -> list[Result]:
        """Start or rejoin the run, and wait for its end."""
        self.cluster.check()
        self.folder.prepare()
        with open_ledger(self.folder, listener.warn) as ledger:
            for submission in ledger.trials.values():
                submission.runs.discard(self.run_id)  # each command gives a trial a new attempt
            if self.retry:
                ledger.hosts.pop(self._host_key, None)
            if (host := ledger.hosts.get(self._host_key)) is None:
                probe = self._follow_up(ledger, self.cluster.states(), [])
                say(f"Slurm job {probe} probes a compute node. The run goes on if you log out.")
        try:
            host = host or self._await_host(probe, listener)
            results = self.complete(self._launcher(host, listener, say, waits=True))
        except KeyboardInterrupt:
            say(f"Slurm's jobs go on. To stop them: scancel --me --name {self.cluster.job_name}")
            raise
        with open_ledger(self.folder, listener.warn) as ledger:
            job = ledger.planners.pop(self.run_id, None)
            if job and self.cluster.states().get(job, JobState()).live:
                self.cluster.cancel(job)
        return results

    def __call__(self) -> None:
        """The planning job."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        try:
            self._plan(Listener())
        except InputError as error:
            raise SystemExit(str(error)) from None

    def _plan(self, listener: Listener) -> None:
        with open_ledger(self.folder, listener.warn) as ledger:
            host = ledger.hosts.get(self._host_key)
        host = host or self._probe()
        with open_ledger(self.folder, listener.warn) as ledger:
            ledger.hosts[self._host_key] = host
            if ledger.planners.get(self.run_id) == os.environ["SLURM_JOB_ID"]:
                del ledger.planners[self.run_id]
        for name in list(os.environ):  # submitted jobs must not inherit this job's variables
            if name.startswith("SLURM_") and name not in _CLUSTER_SETTINGS:
                del os.environ[name]
        with suppress(RoundQueued):
            self.complete(self._launcher(host, listener, print, waits=False))
            self.when_done()

    def _probe(self) -> Host:
        with node_workers() as workers:
            host = workers.host(self.device)
        if self.cluster.resources.wants_gpu and self.device == "auto" and host.device == "cpu":
            raise InputError(
                f"--gpus: torch {host.packages['torch']} finds no GPU on the compute node. "
                "Install a build of torch for its GPUs."
            )
        return host

    def _await_host(self, job: str, listener: Listener) -> Host:
        warned: set[str] = set()
        for _ in polls():
            state = self.cluster.states().get(job, JobState())
            with open_ledger(self.folder, listener.warn) as ledger:
                if host := ledger.hosts.get(self._host_key):
                    return host
                if state.preempted:
                    job = self._follow_up(ledger, self.cluster.states(), [])
                elif not state.live:
                    break
            explain_wait(state, warned, listener.warn)
        last = self.cluster.log(job).strip().splitlines()[-1:]
        no_log = f"it left no log. The nodes must see {self.folder.path} and {sys.executable}."
        cause = "it was cancelled" if state.name == "CANCELLED" else last[0] if last else no_log
        raise InputError(f"Slurm job {job} did not describe its node: {cause}")

    def _follow_up(self, ledger: JobLedger, states: dict[str, JobState], after: list[str]) -> str:
        """The id of the pending planning job, which is submitted if there is none."""
        job = ledger.planners.get(self.run_id)
        if job is None or not states.get(job, JobState()).live:
            [job] = self.cluster.submit([self], after)
            ledger.planners[self.run_id] = job
        return job

    def _launcher(
        self, host: Host, listener: Listener, say: Callable[[str], None], *, waits: bool
    ) -> SlurmLauncher:
        common = (self.folder, host, self.provenance, listener, self.retry)
        return SlurmLauncher(*common, self.cluster, self.run_id, self._follow_up, say, waits)

    @property
    def run_id(self) -> str:
        """An id that is stable across repeats of the same command."""
        return digest([self.suite_id, self.retry, self._host_key])

    @cached_property
    def _host_key(self) -> str:
        """The node is probed again when this key changes. It is pickled with the planning job."""
        libraries = sorted(f"{each.name} {each.version}" for each in metadata.distributions())
        resources = dataclasses.asdict(self.cluster.resources) | {"minutes": None}
        return digest([resources, self.device, sys.executable, __version__, libraries])
