"""The table of pointers with which one kernel launch updates many tensors."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate

from torch import Tensor

from optlab.optim.fused.batch import Batch
from optlab.optim.fused.rules import Rule

# The columns, as in `Row` of cpu/job.h. STATE is the first of four, and CHANNELS of two.
WEIGHTS, GRAD, SIZE, FIRST_CHUNK, KEY, STEP, CORRECTION, STATE = range(8)
POSITIONS, CHANNELS, COLUMNS = STATE + 4, STATE + 5, STATE + 7


class Table:
    """One int64 row for each tensor, and the owning row of each chunk of work.

    They are flat arrays of the standard library, since torch can be installed without NumPy.
    """

    def __init__(self, rule: Rule, batch: Batch, chunk: int) -> None:
        self.stride = batch.kind.stride if rule.sampled else 1
        sizes = [-(-size // self.stride) for size in batch.sizes]
        chunks = [-(-size // chunk) for size in sizes]
        self.count, self.elements = len(sizes), sum(sizes)
        self.owners = array("i")
        for row, count in enumerate(chunks):
            self.owners += array("i", [row]) * count
        self.rows = array("q", [0]) * (self.count * COLUMNS)
        self._fill(SIZE, sizes)
        self._fill(FIRST_CHUNK, accumulate(chunks[:-1], initial=0))
        self._fill(KEY, batch.keys)
        filters = batch.filters or [(1, 1, 1)] * self.count
        for column, values in enumerate(zip(*filters, strict=True), POSITIONS):
            self._fill(column, values)
        for column, name in enumerate(("step", "correction", *rule.slots), STEP):
            if name in batch.states[0]:
                self._fill(column, [state[name].data_ptr() for state in batch.states])
        self._addresses: list[list[int]] = []

    def _fill(self, column: int, values: Iterable[int]) -> None:
        self.rows[column::COLUMNS] = array("q", values)

    def point_at(self, weights: Sequence[Tensor], grads: Sequence[Tensor]) -> bool:
        """Fill in this step's addresses. Returns whether any has changed."""
        addresses = [list(map(Tensor.data_ptr, tensors)) for tensors in (weights, grads)]
        if addresses == self._addresses:
            return False
        self._addresses = addresses
        self._fill(WEIGHTS, addresses[0])
        self._fill(GRAD, addresses[1])
        return True
