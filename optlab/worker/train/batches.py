"""The order of the data. For one seed it is the same in every cell, so differences are paired."""

from collections.abc import Iterator, Mapping, Sequence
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
from optlab.workloads.loaders import Loaded, LoadedSet, worker_options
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
    chunks = islice(_training_chunks(data, train.batch_size, seed), ranks.rank, None, ranks.size)
    # Now, because a stream may draw random numbers, and a resumed trial sets their state next.
    next(islice(chunks, skip, skip), None)
    if streamed:
        return (_batch(workload, data, chunk, len(chunk)) for chunk in chunks)
    return _loaded(workload, data, chunks, train.workers, seed, skip)


def validation_batches(workload: Workload, train: Train, workers: int = 0) -> Iterator[MicroBatch]:
    data, size = workload.val, train.eval_batch_size or train.batch_size
    if isinstance(data, IterableDataset):
        for samples in _chunks(islice(data, train.eval_limit), size):
            yield _batch(workload, data, samples, len(samples))
    else:
        chunks = _validation_chunks(data, size, train.eval_limit)
        yield from _loaded(workload, data, chunks, workers, seed=0)


def _training_chunks(data: Any, size: int, seed: int) -> Iterator[list[Any]]:
    if isinstance(data, IterableDataset):
        return _chunks(_repeated(data), size)
    if isinstance(data, LoadedSet) and not (data.is_shuffled and data.takes_each_once):
        return data.own_batches(size) or _chunks(data.indices(), size)
    return _chunks(sample_order(len(data), seed), size)


def _validation_chunks(data: Any, size: int, limit: int | None) -> Iterator[list[Any]]:
    order: Sequence[Any] = range(len(data))
    if isinstance(data, LoadedSet) and not data.takes_each_once:
        order = [index for group in data.one_pass for index in group]
        if data.own_batches(size):
            share = min(1, (limit or len(order)) / len(order))
            return _spaced(data.one_pass, max(1, int(share * len(data.one_pass))))
    return _chunks(_spaced(order, min(len(order), limit or len(order))), size)


def _spaced(items: Sequence[Any], used: int) -> Iterator[Any]:
    return (items[index * len(items) // used] for index in range(used))


def _loaded(
    workload: Workload,
    data: Any,
    chunks: Iterator[list[Any]],
    workers: int,
    seed: int,
    skip: int = 0,
) -> Iterator[MicroBatch]:
    if isinstance(data, LoadedSet) and data.loader.num_workers and data.loader.worker_init_fn:
        workers = workers or 1  # its dataset may work only where that function has run
    if not workers:
        return (_batch(workload, data, _fetch(data, chunk), len(chunk)) for chunk in chunks)
    # A generator of its own keeps the loader from drawing on the one that dropout uses.
    loader = DataLoader(
        _InWorker(workload, data, seed),
        sampler=enumerate(chunks, skip),
        batch_size=None,
        collate_fn=lambda batch: batch,
        num_workers=workers,
        generator=Generator(),
        **worker_options(data),
    )
    return iter(loader)


class _InWorker(Dataset[MicroBatch]):
    """Seeds each batch by its index, so that random augmentation does not depend on the worker."""

    def __init__(self, workload: Workload, data: Any, seed: int) -> None:
        self.workload, self.data, self.seed = workload, data, seed

    def __getitem__(self, numbered: tuple[int, list[Any]]) -> MicroBatch:
        number, indices = numbered
        first = indices[0] if isinstance(indices[0], int) else 0  # a sampler may give any key
        seed_everything(int(np.random.default_rng([self.seed, number, abs(first)]).integers(2**32)))
        return _batch(self.workload, self.data, _fetch(self.data, indices), len(indices))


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


def _fetch(data: Any, indices: list[Any]) -> Any:
    data = data.dataset if isinstance(data, LoadedSet) else data
    if fetch_many := getattr(data, "__getitems__", None):
        return fetch_many(indices)
    return [data[index] for index in indices]


def _batch(workload: Workload, source: Any, samples: Any, size: int) -> MicroBatch:
    own = source.collate if isinstance(source, Loaded) else None
    data: Tensor | Mapping[str, Any] = (own or workload.collate or default_collate)(samples)
    tokens = workload.tokens
    return MicroBatch(
        data=data,
        count=int(workload.count(data)) if workload.count else size,
        tokens=int(tokens(data)) if callable(tokens) else size * (tokens or 0),
    )
