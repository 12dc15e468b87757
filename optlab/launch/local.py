"""Running trials on this machine."""

import time
from collections import deque
from dataclasses import dataclass

from optlab.launch.attempt import attempt
from optlab.launch.lanes import Lane, on_each
from optlab.launch.launcher import Launcher
from optlab.launch.workers import Workers
from optlab.schema.result import Result
from optlab.schema.trial import Trial

_POLL_SECONDS = 0.2


@dataclass
class LocalLauncher(Launcher):
    workers: Workers
    device: str

    def launch(self, trials: list[Trial]) -> list[Result]:
        waiting, lanes = deque(trials), [Lane(self.workers, self.device)]
        return on_each(lanes, lambda lane: self.drain(waiting, lane.workers, lane.device))[0]

    def drain(self, waiting: deque[Trial], workers: Workers, device: str) -> list[Result]:
        """Run trials until none is waiting. One that another run holds goes to the back."""
        results = []
        met: set[str] = set()
        while not workers.stopped:
            try:
                trial = waiting.popleft()  # other threads may take from the same queue
            except IndexError:
                break
            with self.folder.claim(trial.id, self.listener.warn) as held:
                result = (
                    (self.arrived(trial) or self._run(trial, workers, device)) if held else None
                )
            if result:
                self.listener.finished(result)
                results.append(result)
                continue
            waiting.append(trial)
            if trial.id in met:
                time.sleep(_POLL_SECONDS)
            met.add(trial.id)
        return results

    def _run(self, trial: Trial, workers: Workers, device: str) -> Result:
        with self.folder.room_for(trial):
            self.listener.started(trial)
            result = attempt(
                workers,
                trial,
                device,
                self.folder.path.absolute(),
                lambda update: self.listener.progressed(trial, update["step"], update["loss"]),
            )
            if workers.stopped and result.status not in ("ok", "inactive", "diverged"):
                raise KeyboardInterrupt
            return self.store(result)
