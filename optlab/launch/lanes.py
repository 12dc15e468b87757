"""Working in threads, so that an interrupt can stop a trial but never lose its result."""

from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TypeVar

from optlab.launch.workers import Workers

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Lane:
    """A device, and the workers that run one trial at a time on it."""

    workers: Workers
    device: str


def on_each(lanes: list[Lane], work: Callable[[Lane], Answer]) -> list[Answer]:
    """Work on all the lanes at once. An interrupt, or an error in one, stops them all."""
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
