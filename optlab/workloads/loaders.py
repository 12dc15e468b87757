"""A DataLoader taken apart, so that a trial can seed its order, resume it and share it out."""

import random
import signal
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain, count, islice
from multiprocessing import parent_process
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
    get_worker_info,
)

from optlab.errors import InvalidError
from optlab.workloads.workload import Workload

_BLOCK = 1024
"""How many items a sampler gives between two swaps of the random state."""
_KEPT_INDICES = 2**20
_CLOSE = 0.1
_GENERATORS: dict[type, Callable[[int], Any]] = {
    torch.Generator: lambda seed: torch.Generator().manual_seed(seed),
    np.random.Generator: np.random.default_rng,
    np.random.RandomState: np.random.RandomState,
    random.Random: random.Random,
}


def without_loaders(workload: Workload, seed: int) -> Workload:
    """Validation data is the same for every seed."""
    parts = {
        name: (LoadedStream if isinstance(data.dataset, IterableDataset) else LoadedSet)(data, own)
        for name, own in (("train", seed), ("val", 0))
        if isinstance(data := getattr(workload, name), DataLoader)
    }
    return replace(workload, **parts) if parts else workload  # type: ignore[arg-type]


def worker_options(data: Any) -> dict[str, Any]:
    """DataLoader's arguments for the processes that load `data`."""
    loader = data.loader if isinstance(data, Loaded) else None
    in_trial = parent_process() is not None

    def start(worker: int) -> None:
        if in_trial:  # A scheduler signals every process, and the trial must live to save.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if loader is not None:
            # The user's code looks for its own dataset there, and not for our wrapper.
            object.__setattr__(get_worker_info(), "dataset", loader.dataset)
            if loader.worker_init_fn:
                loader.worker_init_fn(worker)

    options = {"multiprocessing_context": "fork", "worker_init_fn": start}
    if loader is None:
        return options
    return options | {"prefetch_factor": loader.prefetch_factor, "timeout": loader.timeout}


class Loaded:
    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self.loader, self.seed = loader, seed
        self.collate = None if loader.collate_fn is default_collate else loader.collate_fn

    def batch_size_note(self, size: int) -> str | None:
        """What the user should know if the suite's batches are not the loader's."""
        return _overruled(size, self.loader.batch_size) if size != self.loader.batch_size else None


def _overruled(size: int, own: Any) -> str:
    return (
        f"Batches hold {size} samples, as the suite's batch_size says, and not the DataLoader's "
        f"{own}. To keep its batches, set train.batch_size to {own}."
    )


class LoadedStream(Loaded, IterableDataset[Any]):
    """The samples of an IterableDataset, in the order in which the loader's workers give them."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        super().__init__(loader, seed)
        self._passes = count()
        self.samples_per_epoch = len(data) if isinstance(data := loader.dataset, Sized) else None
        self.has_epochs = self.samples_per_epoch is not None

    def __iter__(self) -> Iterator[Any]:
        if not (workers := self.loader.num_workers):
            return iter(self.loader.dataset)  # type: ignore[call-overload]
        lists = DataLoader(
            self.loader.dataset,
            self.loader.batch_size,
            collate_fn=list,
            num_workers=workers,
            generator=torch.Generator().manual_seed(_seed_of(self.seed, next(self._passes))),
            **worker_options(self),
        )
        return chain.from_iterable(lists)


class LoadedSet(Loaded, Dataset[Any]):
    """A dataset with the order of its sampler, which depends on the seed and on nothing else."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        super().__init__(loader, seed)
        self.dataset: Any = loader.dataset
        sampler: Any = loader.batch_sampler
        self.has_own_batches = type(sampler) is not BatchSampler
        self._sampler = sampler if self.has_own_batches else sampler.sampler
        if type(self._sampler) is DistributedSampler:  # a trial shares each step among its ranks
            kind: Any = RandomSampler if self._sampler.shuffle else SequentialSampler
            self._sampler = kind(self._sampler.dataset)
        if any(getattr(each, "num_replicas", 1) != 1 for each in _nested(self._sampler)):
            raise InvalidError(
                "The DataLoader's sampler gives one rank's share, and optlab would share that out "
                "again. Give it num_replicas=1 and rank=0."
            )
        self._usual_size = getattr(sampler, "batch_size", None)
        self._head: list[list[Any]] = []
        self._kept = 0
        self._blocks = chain.from_iterable(map(self._epoch, count()))

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    def __len__(self) -> int:
        """The samples of an epoch, or the dataset's where the sampler does not say."""
        if not isinstance(self._sampler, Sized):
            return len(self.dataset)
        if self.has_own_batches:
            return sum(map(len, islice(self._items(), len(self._sampler))))
        return len(self._sampler)

    @property
    def has_epochs(self) -> bool:
        return isinstance(self._sampler, Sized)

    @property
    def takes_each_once(self) -> bool:
        """Whether the sampler is one of those that `shuffle` chooses between."""
        plain = type(self._sampler) is SequentialSampler or self.is_shuffled
        return plain and len(self._sampler) == len(self.dataset)

    @property
    def is_shuffled(self) -> bool:
        return type(self._sampler) is RandomSampler and not self._sampler.replacement

    def indices(self) -> Iterator[Any]:
        """Epoch after epoch, without end."""
        return chain.from_iterable(self._items()) if self.has_own_batches else self._items()

    def own_batches(self, size: int) -> Iterator[list[Any]] | None:
        """The batch sampler's, without end, if `size` is about theirs."""
        if not self.has_own_batches:
            return None
        sizes = self._first_sizes()
        usual = size in (self._usual_size, Counter(sizes).most_common(1)[0][0])
        # Budgets count each batch as `size`, so even the usual size must be near the mean.
        allowed = 3 * _CLOSE if usual else _CLOSE
        return self._items() if abs(size / np.mean(sizes) - 1) <= allowed else None

    @cached_property
    def one_pass(self) -> list[list[Any]]:
        """An epoch, in the batch sampler's batches or as single samples."""
        items: Iterator[Any] = chain.from_iterable(self._epoch(0))
        if not self.has_epochs:  # it may have no end
            items = islice(items, len(self.dataset))
        return [item if self.has_own_batches else [item] for item in items]

    def batch_size_note(self, size: int) -> str | None:
        if not self.has_own_batches:
            return _overruled(size, self._usual_size) if size != self._usual_size else None
        mean = np.mean(self._first_sizes())
        if self.own_batches(size) is None:
            return _overruled(size, round(mean))
        if abs(size / mean - 1) <= _CLOSE / 10:
            return None
        return (
            f"The DataLoader's batch sampler makes the batches, of {mean:.3g} samples on average. "
            f"Samples a second, and a budget of samples or epochs, count each as {size}."
        )

    def _first_sizes(self) -> list[int]:
        next(self._items())
        return list(map(len, self._head[0]))

    def _items(self) -> Iterator[Any]:
        """A sampler may have state, so it is read once, and its start is kept for other readers."""
        for number in count():
            if number < len(self._head):
                yield from self._head[number]
                continue
            block = next(self._blocks)
            if self._kept < _KEPT_INDICES:
                self._head.append(block)
                self._kept += sum(map(len, block)) if self.has_own_batches else len(block)
            yield from block

    def _epoch(self, epoch: int) -> Iterator[list[Any]]:
        with _seeded(seed := _seed_of(self.seed, epoch)):
            for sampler in _nested(self._sampler):
                for name, value in getattr(sampler, "__dict__", {}).items():
                    if make := _GENERATORS.get(type(value)):
                        setattr(sampler, name, make(seed))
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            items = iter(self._sampler)
        for number in count():
            with _seeded(_seed_of(self.seed, epoch, number + 1)):
                drawn: Iterable[Any] = islice(items, _BLOCK)
                block = list(map(list, drawn) if self.has_own_batches else drawn)
            if not block and not number:
                raise InvalidError(f"The DataLoader's sampler gives no samples in epoch {epoch}.")
            if not block:
                return
            yield block


def _nested(sampler: Any) -> Iterator[Any]:
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _seed_of(*numbers: int) -> int:
    return int(np.random.default_rng(numbers).integers(2**32))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """A sampler must not draw from the numbers that dropout uses, whose use differs by cell."""
    python, numpy, generator = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(generator)
