"""The table of pointers with which one kernel launch updates many tensors."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from optlab.optim.fused.batch import Batch
from optlab.optim.fused.rules import Rule

# The columns, as in `Row` of cpu/job.h. STATE is the first of four, and CHANNELS of two.
WEIGHTS, GRAD, SIZE, FIRST_CHUNK, KEY, STEP, CORRECTION, STATE = range(8)
POSITIONS, CHANNELS, COLUMNS = STATE + 4, STATE + 5, STATE + 7


class Table:
    """One int64 row for each tensor, and the owning row of each chunk of work."""

    def __init__(self, rule: Rule, batch: Batch, chunk: int) -> None:
        self.stride = batch.kind.stride if rule.sampled else 1
        sizes = -(-np.array(batch.sizes, dtype=np.int64) // self.stride)
        chunks = -(-sizes // chunk)
        self.elements = int(sizes.sum())
        self.owners = np.repeat(np.arange(len(sizes), dtype=np.int32), chunks)
        self.rows = np.zeros((len(sizes), COLUMNS), dtype=np.int64)
        self.rows[:, SIZE] = sizes
        self.rows[:, FIRST_CHUNK] = chunks.cumsum() - chunks
        self.rows[:, KEY] = batch.keys
        self.rows[:, POSITIONS:] = batch.filters or 1
        for column, name in enumerate(("step", "correction", *rule.slots), STEP):
            if name in batch.states[0]:
                self.rows[:, column] = [state[name].data_ptr() for state in batch.states]
        self._addresses: list[list[int]] = []

    def point_at(self, weights: Sequence[Tensor], grads: Sequence[Tensor]) -> bool:
        """Fill in this step's addresses. Returns whether any has changed."""
        addresses = [list(map(Tensor.data_ptr, tensors)) for tensors in (weights, grads)]
        if addresses == self._addresses:
            return False
        self.rows[:, WEIGHTS], self.rows[:, GRAD] = self._addresses = addresses
        return True
