"""What CUDA's caching allocator reserves for a sequence of allocations, at its default settings."""

from bisect import bisect_left, insort
from dataclasses import dataclass

from optlab.worker.estimate.timeline import Block, Span

MIB = 2**20
# As in c10/core/AllocatorConfig.h.
UNIT = 512
_LARGEST_SMALL = MIB
_SMALL_SEGMENT = 2 * MIB
_SMALLEST_ALONE = 10 * MIB
_SHARED_SEGMENT = 20 * MIB
_SEGMENT_UNIT = 2 * MIB


@dataclass
class _Pool:
    """Best fit among the free ranges. Ranges of one segment join again when they are free."""

    least_remainder: int

    def __post_init__(self) -> None:
        self.by_size: list[tuple[int, int]] = []
        self.starts: dict[int, int] = {}
        self.ends: dict[int, int] = {}

    def take(self, size: int) -> tuple[int, int] | None:
        if (place := bisect_left(self.by_size, (size, 0))) == len(self.by_size):
            return None
        start = self.by_size[place][1]
        whole = self._remove(start)
        if whole - size < self.least_remainder:
            return start, whole
        self.give(start + size, whole - size)
        return start, size

    def give(self, start: int, size: int) -> None:
        if start + size in self.starts:
            size += self._remove(start + size)
        if start in self.ends:
            start = self.ends[start]
            size += self._remove(start)
        insort(self.by_size, (size, start))
        self.starts[start], self.ends[start + size] = size, start

    def _remove(self, start: int) -> int:
        size = self.starts.pop(start)
        del self.ends[start + size], self.by_size[bisect_left(self.by_size, (size, start))]
        return size


class CachingAllocator:
    def __init__(self) -> None:
        self.reserved = self._segments = 0
        self._pools = {True: _Pool(UNIT), False: _Pool(_LARGEST_SMALL + 1)}
        self.held: dict[Block, tuple[_Pool, int, int]] = {}

    def allocate(self, block: Block) -> None:
        if not block.size or block in self.held:
            return
        size = -(-block.size // UNIT) * UNIT
        pool = self._pools[size <= _LARGEST_SMALL]
        if (taken := pool.take(size)) is None:
            if size < _SMALLEST_ALONE:
                segment = _SMALL_SEGMENT if size <= _LARGEST_SMALL else _SHARED_SEGMENT
            else:
                segment = -(-size // _SEGMENT_UNIT) * _SEGMENT_UNIT
            self._segments += 1  # which leaves a gap, since segments never join
            pool.give(self.reserved + self._segments, segment)
            self.reserved += segment
            taken = pool.take(size)
        assert taken
        self.held[block] = (pool, *taken)

    def free(self, block: Block) -> None:
        if block in self.held:
            pool, start, size = self.held.pop(block)
            pool.give(start, size)


def reserved_bytes(step: Span) -> int:
    """After a first step that creates the state, and two more."""
    allocator = CachingAllocator()
    waiting = [block for block in step.resident if block.role == "state"]
    for block in step.resident:
        if block.role != "state":
            allocator.allocate(block)
    for _ in range(3):
        before = allocator.reserved, allocator.held.copy()
        for block, sign, phase in step.events:
            while phase == "update" and waiting:
                allocator.allocate(waiting.pop(0))
            if sign > 0:
                allocator.allocate(block)
            else:
                allocator.free(block)
        while waiting:
            allocator.allocate(waiting.pop(0))
        if before == (allocator.reserved, allocator.held):
            break  # the next step would repeat this one
    return allocator.reserved
