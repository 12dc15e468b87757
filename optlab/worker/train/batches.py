"""The order of the data. For one seed it is the same in every cell, so differences are paired."""

import multiprocessing
import signal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
from torch import Generator, Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from optlab.errors import InvalidError
from optlab.schema.settings import Train
from optlab.worker.process.outcome import seed_everything
from optlab.worker.process.ranks import Ranks
from optlab.workloads.workload import Workload

_LARGEST_SHUFFLE = 2**24
_DRAWS = 2**16


@dataclass(frozen=True)
class MicroBatch:
    data: Any
    count: int
    """How many items its loss is the mean of."""
    tokens: int


def sample_order(size: int, seed: int) -> Iterator[int]:
    """Indices without end: a new shuffle each epoch, or random draws from a very large dataset."""
    for epoch in count():
        generator = np.random.default_rng([seed, epoch])
        if size > _LARGEST_SHUFFLE:
            order = generator.integers(size, size=_DRAWS)
        else:
            order = generator.permutation(size)
        for start in range(0, len(order), 4096):
            yield from order[start : start + 4096].tolist()


def training_batches(
    workload: Workload, train: Train, seed: int, ranks: Ranks | None = None, skip: int = 0
) -> Iterator[MicroBatch]:
    """This rank's micro-batches, after the first `skip`.

    All are cut from one stream of samples, so a step sees the same samples however it is divided
    between batch size, accumulation and ranks.
    """
    ranks, data = ranks or Ranks(), workload.train
    streamed = isinstance(data, IterableDataset)
    if streamed and train.workers:
        raise InvalidError("train.workers needs a dataset with a length. Set it to 0.")
    stream = _repeated(data) if streamed else sample_order(len(data), seed)  # type: ignore[arg-type]
    chunks = islice(_chunks(stream, train.batch_size), ranks.rank, None, ranks.size)
    # Now, because a stream may draw random numbers, and a resumed trial sets their state next.
    next(islice(chunks, skip, skip), None)
    if not train.workers:
        return (
            _batch(workload, chunk if streamed else _fetch(data, chunk), len(chunk))
            for chunk in chunks
        )
    # A generator of its own keeps the loader from drawing on the one that dropout uses.
    loader = DataLoader(
        _InWorker(workload, seed),
        sampler=enumerate(chunks, skip),
        batch_size=None,
        collate_fn=lambda batch: batch,
        num_workers=train.workers,
        generator=Generator(),
        multiprocessing_context="fork",
        worker_init_fn=_ignore_sigterm if multiprocessing.parent_process() else None,
    )
    return iter(loader)


def validation_batches(workload: Workload, train: Train) -> Iterator[MicroBatch]:
    data, size = workload.val, train.eval_batch_size or train.batch_size
    if isinstance(data, IterableDataset):
        for samples in _chunks(islice(data, train.eval_limit), size):
            yield _batch(workload, samples, len(samples))
        return
    length = len(data)  # type: ignore[arg-type]
    used = min(length, train.eval_limit or length)
    for chunk in _chunks((index * length // used for index in range(used)), size):
        yield _batch(workload, _fetch(data, chunk), len(chunk))


class _InWorker(Dataset[MicroBatch]):
    """Seeds each batch by its index, so that random augmentation does not depend on the worker."""

    def __init__(self, workload: Workload, seed: int) -> None:
        self.workload, self.seed = workload, seed

    def __getitem__(self, numbered: tuple[int, list[int]]) -> MicroBatch:
        number, indices = numbered
        seed_everything(int(np.random.default_rng([self.seed, number, indices[0]]).integers(2**32)))
        return _batch(self.workload, _fetch(self.workload.train, indices), len(indices))


def _ignore_sigterm(worker: int) -> None:
    """A scheduler signals every process, and a dead loader would fail the trial as it saves."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _repeated(data: Any) -> Iterator[Any]:
    while True:
        empty = True
        for sample in data:
            empty = False
            yield sample
        if empty:
            raise InvalidError(
                "Workload.train yields no more samples. Make its __iter__ start from the "
                "beginning each time, or train for fewer steps."
            )


def _chunks(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while chunk := list(islice(items, size)):
        yield chunk


def _fetch(data: Any, indices: list[int]) -> Any:
    if fetch_many := getattr(data, "__getitems__", None):
        return fetch_many(indices)
    return [data[index] for index in indices]


def _batch(workload: Workload, samples: Any, size: int) -> MicroBatch:
    data: Tensor | Mapping[str, Any] = (workload.collate or default_collate)(samples)
    tokens = workload.tokens
    return MicroBatch(
        data=data,
        count=int(workload.count(data)) if workload.count else size,
        tokens=int(tokens(data)) if callable(tokens) else size * (tokens or 0),
    )
