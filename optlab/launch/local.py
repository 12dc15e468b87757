"""Running trials on this machine."""

from dataclasses import dataclass

from optlab.launch.attempt import attempt
from optlab.launch.launcher import Launcher
from optlab.launch.workers import Workers
from optlab.spec.result import Result
from optlab.spec.trial import Trial


@dataclass
class LocalLauncher(Launcher):
    workers: Workers
    device: str

    def launch(self, trials: list[Trial]) -> list[Result]:
        return [self._run(trial) for trial in trials]

    def _run(self, trial: Trial) -> Result:
        self.listener.started(trial)
        result = attempt(
            self.workers,
            trial,
            self.device,
            self.folder.path.absolute(),
            lambda update: self.listener.progressed(trial, update["step"], update["loss"]),
        )
        result = self.store(result)
        self.listener.finished(result)
        return result
