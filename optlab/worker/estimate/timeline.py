"""The allocations and frees of a trace, in order, and the peaks that they add up to."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

from torch import UntypedStorage


@dataclass(eq=False, slots=True)
class Block:
    """The memory behind one storage, or what a kernel holds while it runs."""

    size: int
    has_values: bool = False
    phase: str | None = None
    """In which it came onto the device. None while it is in host memory."""
    role: str = "temporary"
    call: Any = None
    """For a kernel's own buffers, the call that takes them."""


Event = tuple[Block, int, str]
"""A block, +1 or -1 as it is allocated or freed, and the phase."""


class Timeline:
    def __init__(self) -> None:
        self.phase = "build"
        self.events: list[Event] = []
        self.live: dict[Block, None] = {}
        """In the order of allocation."""
        self.level = 0
        self.reused: Block | None = None
        """If it is freed before the next operator, the last one wrote its result into it."""
        self._watched: dict[weakref.ref[UntypedStorage], Block] = {}

    def attach(self, storage: UntypedStorage, has_values: bool) -> Block:
        """Give a storage a block, which is freed with it."""
        block = vars(storage)["block"] = Block(storage.nbytes(), has_values)
        self._watched[weakref.ref(storage, self._storage_freed)] = block
        return block

    def allocate(self, block: Block) -> None:
        """Count a block as device memory, unless it already is."""
        if block.phase is None:
            block.phase = self.phase
            self.live[block] = None
            self.level += block.size
            self.events.append((block, 1, self.phase))

    def free(self, block: Block) -> None:
        if block in self.live:
            del self.live[block]
            self.level -= block.size
            place = len(self.events) - (block is self.reused)
            self.events.insert(place, (block, -1, self.phase))

    def borrow(self, block: Block) -> None:
        self.events += [(block, 1, self.phase), (block, -1, self.phase)]

    def resize(self, storage: UntypedStorage, size: int) -> None:
        old = vars(storage)["block"]
        self.free(old)
        new = vars(storage)["block"] = Block(size, old.has_values)
        self._watched[weakref.ref(storage)] = new  # equal to the key that has the callback
        self.allocate(new)

    def cut(self) -> list[Event]:
        """The events since the last cut."""
        events, self.events, self.reused = self.events, [], None
        return events

    def _storage_freed(self, reference: weakref.ref[UntypedStorage]) -> None:
        self.free(self._watched.pop(reference))


@dataclass(frozen=True)
class Span:
    """A stretch of a trace, such as one step."""

    resident: list[Block]
    """What was allocated when it began."""
    events: list[Event]

    def levels(self, unit: int = 1) -> list[int]:
        """The bytes in use after each event, with each block rounded up to the unit."""
        changes = [-sign * (-block.size // unit) * unit for block, sign, _ in self.events]
        return list(accumulate(changes, initial=total(self.resident, unit)))[1:]

    def peaks(self, unit: int = 1) -> "defaultdict[str, Peak]":
        """The highest level in each phase."""
        highest: dict[str, tuple[int, int]] = {}
        for place, level in enumerate(self.levels(unit)):
            if level > highest.get(phase := self.events[place][2], (-1, 0))[0]:
                highest[phase] = level, place
        peaks: defaultdict[str, Peak] = defaultdict(lambda: Peak("build", Counter()))
        roles: Counter[str] = Counter()
        counted = -len(self.resident)
        changes = iter([*((block, 1, "") for block in self.resident), *self.events])
        for phase, (_, place) in sorted(highest.items(), key=lambda item: item[1][1]):
            for block, sign, _ in islice(changes, place + 1 - counted):
                roles[block.role] -= sign * (-block.size // unit) * unit
            counted, peaks[phase] = place + 1, Peak(phase, roles.copy())
        return peaks


def interpolated(spans: dict[int, Span], batch_size: int) -> Span | None:
    """The span at a batch size between those of two others, if they determine it.

    They do if both have the same events, and each block keeps its size or grows with the batch.
    """
    (few, small), (many, large) = spans.items()
    if (len(small.resident), len(small.events)) != (len(large.resident), len(large.events)):
        return None
    partners = dict(zip(large.resident, small.resident, strict=True))
    for low, high in zip(small.events, large.events, strict=True):
        if low[1:] != high[1:] or partners.setdefault(high[0], low[0]) is not low[0]:
            return None
    grown = {}
    for block, partner in partners.items():
        if block.size != partner.size:
            if block.size * few != partner.size * many:
                return None
            grown[block] = Block(block.size * batch_size // many, role=block.role)
    events = [(grown.get(block, block), sign, phase) for block, sign, phase in large.events]
    return Span([grown.get(block, block) for block in large.resident], events)


@dataclass(frozen=True)
class Peak:
    phase: str
    roles: Counter[str]
    """Its bytes, by what they hold."""

    @property
    def size(self) -> int:
        return self.roles.total()


def total(blocks: Iterable[Block], unit: int = 1) -> int:
    return -sum(-block.size // unit for block in blocks) * unit
