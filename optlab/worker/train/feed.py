"""A trial's one pass over its data, which dry runs and evaluations look at without disturbing."""

import copy
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import IO

from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import IterableDataset

from optlab.errors import InvalidError
from optlab.schema.settings import Train
from optlab.worker.process.ranks import Ranks
from optlab.worker.train.batches import MicroBatch, training_batches, validation_batches
from optlab.workloads.images import StoredImages
from optlab.workloads.loaders import LoadedSet
from optlab.workloads.workload import Workload

_MOST_REPLAYED_BYTES = 1 << 30


class Feed:
    """A dataset may draw on an iterator or a generator of its own, so each batch is read once."""

    kept_batches = 1
    """How many of a stream's first batches `again` can give. Raise it before training starts."""

    def __init__(self, workload: Workload, train: Train, seed: int, ranks: Ranks) -> None:
        self._val_workers = _own_workers(workload.val)
        self.workers = train.workers or _own_workers(workload.train)
        train = train.model_copy(update={"workers": self.workers})
        self._workload, self._train, self._seed, self._ranks = workload, train, seed, ranks
        self._alone = train.model_copy(update={"workers": 0})
        self._evaluating = train
        self._streamed = isinstance(workload.train, IterableDataset)
        self._head: list[MicroBatch] = []
        self._replay: IO[bytes] | None = None
        self._val_batches: int | None = None

    def first(self) -> MicroBatch:
        """A copy of the batch that training starts with.

        The first call draws the random numbers that the batch needs, so make it outside a dry run.
        """
        if not self._head:
            train = self._train if self._streamed else self._alone
            self._rest = training_batches(self._workload, train, self._seed, self._ranks)
            self._head.append(_copied(next(self._rest)))
            if self.workers:
                self._rest = iter(())  # which ends any process that it took
        batch = _copied(self._head[0])
        if isinstance(images := self._workload.train, StoredImages):
            # Dry runs must see the dtype that the model will get.
            return replace(batch, data=(images.standardized(batch.data[0]), batch.data[1]))
        return batch

    def training(self, skip: int = 0) -> Iterator[MicroBatch]:
        """This rank's micro-batches, after the first `skip`. Call it once."""
        if not self._streamed and (skip or self._train.workers):
            return training_batches(self._workload, self._train, self._seed, self._ranks, skip)
        batches = chain([self.first()], self._keeping_head())
        # Now, because a stream may draw random numbers, and a resumed trial sets their state next.
        next(islice(batches, skip, skip), None)
        return batches

    def again(self) -> Iterator[MicroBatch]:
        """Training batches for a pass on the side. A stream gives only those already read."""
        if self._streamed:
            return map(_copied, self._head)
        return training_batches(self._workload, self._alone, self._seed)

    def validation(self) -> Iterator[MicroBatch]:
        """The same batches every time. Those of a stream are replayed from a temporary file."""
        if not isinstance(self._workload.val, IterableDataset):
            return validation_batches(self._workload, self._evaluating, self._val_workers)
        return self._replayed(self._replay) if self._replay else self._recorded()

    def halve_validation_batches(self) -> bool:
        """False if it cannot: the suite sets their size, they hold one sample, or they stream."""
        size = self._evaluating.eval_batch_size or self._train.batch_size
        if (
            self._train.eval_batch_size
            or size == 1
            or isinstance(self._workload.val, IterableDataset)
        ):
            return False
        self._evaluating = self._train.model_copy(update={"eval_batch_size": size // 2})
        return True

    def _keeping_head(self) -> Iterator[MicroBatch]:
        for batch in self._rest:
            if self._streamed and len(self._head) < self.kept_batches:
                self._head.append(_copied(batch))
            yield batch

    def _replayed(self, file: IO[bytes]) -> Iterator[MicroBatch]:
        file.seek(0)
        for _ in range(self._val_batches or 0):
            yield pickle.load(file)

    def _recorded(self) -> Iterator[MicroBatch]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        whole, count = self._val_batches is None, 0
        for batch in validation_batches(self._workload, self._train):
            whole = whole and _append(file, batch)
            count += 1
            yield batch
        if self._val_batches not in (None, count):
            raise InvalidError(
                f"Workload.val gave {self._val_batches} batches and then {count}, and they are too "
                "large to keep or cannot be pickled. Make its __iter__ start from the beginning."
            )
        self._replay, self._val_batches = file if whole else None, count
        if not whole:
            file.close()


def _own_workers(data: object) -> int:
    """Those of a DataLoader. One that streams runs them itself."""
    return data.loader.num_workers if isinstance(data, LoadedSet) else 0


def _compact(batch: MicroBatch) -> MicroBatch:
    """With its own memory: a view would bring the whole tensor that it is part of."""
    return MicroBatch(tree_map_only(Tensor, _own_copy, batch.data), batch.count, batch.tokens)


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _copied(batch: MicroBatch) -> MicroBatch:
    """A loss may change its batch in place."""
    try:
        return copy.deepcopy(_compact(batch))
    except (TypeError, RuntimeError):  # it holds something that has no copy, such as an open file
        return _compact(batch)


def _append(file: IO[bytes], batch: MicroBatch) -> bool:
    try:
        pickle.dump(_compact(batch), file)
        file.flush()
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError, OSError):
        return False
    return file.tell() <= _MOST_REPLAYED_BYTES
