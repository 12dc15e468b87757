"""Fetching the next step's batches while the device works on this step."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from optlab.worker.meters.devices import Device
from optlab.worker.train.batches import MicroBatch
from optlab.worker.train.run import Run, map_tensors
from optlab.workloads.batches import is_plain


class Prefetcher(Iterator[MicroBatch]):
    """Batches in their order, of which `fetch_ahead` loads and pins some early."""

    def __init__(self, batches: Iterator[MicroBatch], device: Device, remaining: int) -> None:
        self._batches, self._device, self._remaining = batches, device, remaining
        self._ready: deque[MicroBatch] = deque()

    def __next__(self) -> MicroBatch:
        self._remaining -= 1
        return self._ready.popleft() if self._ready else next(self._batches)

    def fetch_ahead(self, count: int) -> None:
        while len(self._ready) < min(count, self._remaining):
            batch = next(self._batches)
            pinned = map_tensors(lambda path, tensor: self._device.pinned(tensor), batch.data)
            self._ready.append(replace(batch, data=pinned))


def prefetched(run: Run, done_steps: int) -> Iterator[MicroBatch]:
    """The run's remaining batches, prefetched where that cannot change them.

    A dataset in this process may share random state with the model, so an early fetch would
    reorder their draws, and a checkpoint would hold the state of a batch not yet used. Loader
    processes seed each batch by its place, and our own datasets draw nothing.
    """
    train, workload, device = run.cell.train, run.workload, Device(run.device)
    batches = run.feed.training(done_steps * train.accumulation)
    if device.has_queue and (run.feed.workers or is_plain(workload.train, workload.collate)):
        return Prefetcher(batches, device, (train.steps - done_steps) * train.accumulation)
    return batches
