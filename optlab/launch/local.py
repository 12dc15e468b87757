"""Running trials on this machine, from threads, so that an interrupt never loses a result."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from optlab.launch.attempt import attempt
from optlab.launch.launcher import Launcher
from optlab.launch.mistakes import Mistakes
from optlab.launch.workers import Workers
from optlab.schema.result import Result
from optlab.schema.trial import Trial

Answer = TypeVar("Answer")
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Lane:
    """A device, and the workers that run one trial at a time on it."""

    workers: Workers
    device: str


def run_on_lanes(lanes: list[Lane], work: Callable[[Lane], Answer]) -> list[Answer]:
    """Run `work` on every lane in parallel. An interrupt or an error in one stops them all."""
    futures: dict[Lane, Future[Answer]] = {}

    def stop() -> None:
        for lane in lanes:
            if lane not in futures or not futures[lane].done():
                lane.workers.stop()

    with ThreadPoolExecutor(len(lanes)) as pool:
        try:
            for lane in lanes:
                futures[lane] = pool.submit(work, lane)
            for future in wait(futures.values(), return_when=FIRST_EXCEPTION).done:
                future.result()
        except BaseException:
            try:
                stop()
                wait(futures.values())  # for the trials' checkpoints
            except KeyboardInterrupt:
                stop()
            raise
        return [future.result() for future in futures.values()]


@dataclass
class LocalLauncher(Launcher):
    workers: Workers
    device: str
    _mistakes: Mistakes = field(default_factory=Mistakes, init=False)

    def launch(self, trials: list[Trial]) -> list[Result]:
        waiting, lanes = deque(trials), [Lane(self.workers, self.device)]
        return run_on_lanes(lanes, lambda lane: self.drain(waiting, lane.workers, lane.device))[0]

    def drain(self, waiting: deque[Trial], workers: Workers, device: str) -> list[Result]:
        """Run trials until the queue is empty. A trial locked by another run is requeued."""
        results = []
        requeued: set[str] = set()
        while not workers.stopped:
            try:
                trial = waiting.popleft()  # other threads may take from the same queue
            except IndexError:
                break
            with self.folder.claim(trial.id, self.listener.warn) as held:
                result = (
                    (self.stored_by_another_run(trial) or self._run(trial, workers, device))
                    if held
                    else None
                )
            if result:
                self.listener.finished(result)
                results.append(result)
                continue
            waiting.append(trial)
            if trial.id in requeued:
                time.sleep(_POLL_SECONDS)
            requeued.add(trial.id)
        return results

    def _run(self, trial: Trial, workers: Workers, device: str) -> Result:
        if refusal := self._mistakes.refusal(trial, workers, device, self.listener):
            return self.store(refusal)
        with self.folder.reserve_space(trial):
            self.listener.started(trial)
            result = attempt(
                workers,
                trial,
                device,
                self.folder.path.absolute(),
                partial(self._relay, trial),
            )
            if workers.stopped and result.status not in ("ok", "inactive", "diverged"):
                raise KeyboardInterrupt
            self._mistakes.note(result)
            return self.store(result)

    def _relay(self, trial: Trial, update: dict[str, Any]) -> None:
        if "warning" in update:
            self.warn_once(update["warning"], about=trial.cell.workload.id)
        else:
            self.listener.progressed(trial, update["step"], update["loss"])
