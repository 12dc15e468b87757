"""Running a round of trials as a Slurm job array."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from optlab.launch.launcher import Launcher, stamp
from optlab.launch.slurm.cluster import (
    LARGEST_ARRAY,
    Cluster,
    JobLedger,
    JobState,
    Submission,
    open_ledger,
)
from optlab.launch.slurm.trial_job import TrialJob
from optlab.schema.result import Result
from optlab.schema.trial import Trial
from optlab.store import ResultFolder

_ORDINARY_WAITS = ("None", "Priority", "Resources", "BeginTime", "Dependency", "Prolog")


class RoundQueued(Exception):
    """Raised by a non-blocking launcher once it has submitted its round."""


def polls() -> Iterator[None]:
    """Yield at growing intervals, to limit the load on the Slurm controller."""
    started = time.monotonic()
    while True:
        yield
        time.sleep(min(30.0, 0.3 + (time.monotonic() - started) / 20))


def explain_wait(state: JobState, warned: set[str], warn: Callable[[str], None]) -> None:
    """Warn, once for each reason, about a pending job that may never start."""
    if state.name == "PENDING" and state.reason not in (*_ORDINARY_WAITS, *warned):
        warned.add(state.reason)
        warn(f"Slurm keeps a job waiting: {state.reason}")


@dataclass
class SlurmLauncher(Launcher):
    cluster: Cluster
    run_id: str
    follow_up: Callable[[JobLedger, dict[str, JobState], list[str]], object]
    """Submits the planning job that continues the run after these jobs.
    """
    say: Callable[[str], None]
    waits: bool

    def launch(self, trials: list[Trial]) -> list[Result]:
        waiting = {trial.id: trial for trial in trials}
        results: list[Result] = []
        begun: set[str] = set()
        warned: set[str] = set()
        for _ in polls() if trials else ():
            with open_ledger(self.folder, self.listener.warn) as ledger:
                states = self.cluster.states()
                for trial in list(waiting.values()):
                    if result := self._collect(trial, ledger, states):
                        results.append(result)
                        self.listener.finished(result)
                        del waiting[trial.id]
                if not waiting:
                    break
                self._submit(list(waiting.values()), ledger, states)
            if not self.waits:
                raise RoundQueued
            for trial in waiting.values():
                state = states[ledger.trials[trial.id].job]
                explain_wait(state, warned, self.listener.warn)
                if state.name == "RUNNING" and trial.id not in begun:
                    begun.add(trial.id)
                    self.listener.started(trial)
        return results

    def _collect(
        self, trial: Trial, ledger: JobLedger, states: dict[str, JobState]
    ) -> Result | None:
        """The trial's result, or None while its job is running or must be submitted again."""
        if (submission := ledger.trials.get(trial.id)) is None:
            return self.stored_by_another_run(trial)
        state = states.get(submission.job, JobState())
        if state.live:
            return None
        if result := self.stored_by_another_run(trial):
            return result
        if self.run_id not in submission.runs:
            return None
        stored = self.folder.read_result(trial, self.listener.warn)
        stored = stored if stamp(stored) != submission.outdated else None
        if state.preempted and (stored is None or stored.stopped_from_outside):
            return None
        if stored:
            return stored
        with self.folder.claim(trial.id, self.listener.warn) as held:
            lost = self._lost(trial, submission.job, state)
            return self.stored_by_another_run(trial) or (self.store(lost) if held else lost)

    def _lost(self, trial: Trial, job: str, state: JobState) -> Result:
        how = {
            "CANCELLED": "was cancelled",
            "TIMEOUT": "passed --time-limit",
            "OUT_OF_MEMORY": "passed --memory",
        }.get(state.name, f"ended without a result; see {self.cluster.log_path(job)}")
        return Result(
            trial=trial,
            status="crashed",
            reason=f"its Slurm job {job} {how}",
            stopped_from_outside=True,
            log=self.cluster.log(job),
        )

    def _submit(self, trials: list[Trial], ledger: JobLedger, states: dict[str, JobState]) -> None:
        """Submit a job for each trial that has no active one."""
        new, found = [], 0
        for trial in trials:
            submission = ledger.trials.get(trial.id)
            if submission is None or not states.get(submission.job, JobState()).live:
                new.append(trial)
            elif self.run_id not in submission.runs:
                submission.runs.add(self.run_id)
                found += 1
        if found:
            self.say(f"Following the jobs that are in Slurm's queue already: {found:,}")
        folder = ResultFolder(self.folder.path.absolute())
        for start in range(0, len(new), LARGEST_ARRAY):
            jobs = [
                TrialJob(trial, folder, self.provenance, self._stamp_now(trial))
                for trial in new[start : start + LARGEST_ARRAY]
            ]
            ids = self.cluster.submit(jobs)
            for job, name in zip(jobs, ids, strict=True):
                submission = Submission(job=name, outdated=job.outdated, runs={self.run_id})
                ledger.trials[job.trial.id], states[name] = submission, JobState("PENDING", "None")
            self.say(f"Submitted Slurm job {ids[0].partition('_')[0]}. It goes on if you log out.")
        if new or found or not self.waits:
            self.follow_up(ledger, states, [ledger.trials[trial.id].job for trial in trials])

    def _stamp_now(self, trial: Trial) -> str | None:
        return stamp(self.folder.read_result(trial, self.listener.warn))
