"""The batches that a trace runs on: the largest that the run would meet, in any size."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from optlab.schema.settings import Train
from optlab.worker.meters.storage import plain_tensors
from optlab.worker.train.batches import training_batches, validation_batches
from optlab.workloads.workload import Workload

_MOST_BATCHES = 1000
_MOST_BYTES = 2**27


class Batches:
    """Call it outside the trace, since data is not fake."""

    def __init__(self, workload: Workload, train: Train) -> None:
        self._workload, self._train = workload, train.model_copy(update={"workers": 0})
        self._largest: dict[bool, tuple[Any, int]] = {}
        self.note: str | None = None

    def training(self, size: int) -> Any:
        return self._sized(size, evaluating=False)

    def evaluation(self, size: int) -> Any:
        """For a training batch of that size."""
        data, train = self._workload.val, self._train
        samples = len(data) if hasattr(data, "__len__") else None
        limits = (train.eval_batch_size or size, _as_count(train.eval_samples), samples)
        return self._sized(min(filter(None, limits)), evaluating=True)

    def _sized(self, size: int, *, evaluating: bool) -> Any:
        if evaluating not in self._largest:
            self._largest[evaluating] = self._scan(size, evaluating), size
        batch, scanned = self._largest[evaluating]
        if size == scanned:
            return batch
        leaves = tree_leaves(batch.data)
        if not all(isinstance(each, Tensor) and each.shape[:1] == (scanned,) for each in leaves):
            return self._scan(size, evaluating)
        return replace(batch, data=tree_map_only(Tensor, lambda x: _with_rows(x, size), batch.data))

    def _scan(self, size: int, evaluating: bool) -> Any:
        train = self._train.model_copy(update={"batch_size": size, "eval_batch_size": size})
        batches: Iterable[Any]
        if evaluating:
            batches = validation_batches(self._workload, train)
        else:
            batches = training_batches(self._workload, train, seed=0)
            batches = islice(batches, train.steps * train.accumulation)
        largest, sizes = None, [0]
        for batch in batches:
            if (held := sum(each.nbytes for each in plain_tensors(batch.data))) >= max(sizes):
                largest = batch
            sizes.append(held)
            if len(sizes) > _MOST_BATCHES or sum(sizes) > _MOST_BYTES:
                break
        if len(set(sizes)) > 2 and not evaluating:
            self.note = (
                f"Batches differ in size. This is for the largest of the first {len(sizes) - 1}."
            )
        return largest


def _as_count(value: Any) -> int | None:
    return value if isinstance(value, int) else None


def _with_rows(tensor: Tensor, rows: int) -> Tensor:
    """Floats repeat one row, which takes no memory. Labels and masks may decide shapes."""
    if tensor.is_floating_point():
        return tensor[:1].expand(rows, *tensor.shape[1:])
    return tensor[torch.arange(rows) % len(tensor)]
