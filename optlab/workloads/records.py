"""Batches of whole records: padded to their longest, or packed."""

from bisect import bisect_left, insort

import numpy as np

from optlab.data.examples import ExampleSplit
from optlab.workloads.batches import ArrayDataset
from optlab.workloads.text import IGNORED


class Records(ArrayDataset):
    def __init__(self, part: ExampleSplit, context: int, multiple: int) -> None:
        self.part, self.context, self.multiple = part, context, multiple

    def __len__(self) -> int:
        return len(self.part.rows)

    def record(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Its ids, and which are marked."""
        start, length, _ = self.part.index.array[self.part.rows[index]]
        stored = np.asarray(self.part.tokens.array[start : start + length], np.int64)
        return np.where(stored < 0, ~stored, stored), stored < 0

    def padded(self, rows: list[np.ndarray], pad: int) -> np.ndarray:
        width = min(-(-max(map(len, rows)) // self.multiple) * self.multiple, self.context)
        batch = np.full((len(rows), width), pad, np.int64)
        for target, row in zip(batch, rows, strict=True):
            target[: len(row)] = row
        return batch


class NextTokens(Records):
    """`(inputs, targets)`. A causal model cannot see padding that comes last, so it has no mask."""

    def shifted(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        ids, counts = self.record(index)
        return ids[:-1], np.where(counts, ids, IGNORED)[1:]

    def fetch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        inputs, targets = zip(*map(self.shifted, indices), strict=True)
        return self.padded(list(inputs), 0), self.padded(list(targets), IGNORED)


class Packed(NextTokens):
    """`(inputs, positions, targets)`, with several records in a row. Positions restart at each."""

    def __init__(self, part: ExampleSplit, context: int) -> None:
        super().__init__(part, context, multiple=context)
        packs = _best_fit(part.index.array[part.rows, 1] - 1, context)
        self.members = np.argsort(packs, kind="stable")
        self.bounds = np.concatenate([[0], np.cumsum(np.bincount(packs))])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def fetch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        inputs, positions, targets = [], [], []
        for index in indices:
            members = self.members[self.bounds[index] : self.bounds[index + 1]]
            ids, wanted = zip(*map(self.shifted, members), strict=True)
            lengths = [*map(len, ids), self.context - sum(map(len, ids))]
            inputs.append(np.concatenate(ids))
            positions.append(np.concatenate([np.arange(length) for length in lengths]))
            targets.append(np.concatenate(wanted))
        return self.padded(inputs, 0), self.padded(positions, 0), self.padded(targets, IGNORED)


def _best_fit(lengths: np.ndarray, room: int) -> np.ndarray:
    """Each record's pack: longest first, into the fullest pack that has room for it."""
    packs = np.empty(len(lengths), np.int64)
    by_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of by_room, in order
    count = 0
    for index in np.argsort(-lengths, kind="stable"):
        length = int(lengths[index])
        if (at := bisect_left(rooms, length)) == len(rooms):
            pack, free, count = count, room, count + 1
        else:
            pack, free = by_room[rooms[at]].pop(), rooms[at]
            if not by_room[free]:
                del by_room[rooms.pop(at)]
        packs[index] = pack
        if free - length not in by_room:
            insort(rooms, free - length)
        by_room.setdefault(free - length, []).append(pack)
    return packs


class LabelledTexts(Records):
    """`(inputs, mask, token types, labels)`. `numbers` gives each stored class its output."""

    def __init__(
        self, part: ExampleSplit, context: int, multiple: int, pad: int, numbers: list[int]
    ) -> None:
        super().__init__(part, context, multiple)
        self.pad, self.numbers = pad, np.array(numbers, np.int64)

    def fetch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        ids, second = zip(*map(self.record, indices), strict=True)
        return (
            self.padded(list(ids), self.pad),
            self.padded(list(map(np.ones_like, ids)), 0),
            self.padded(list(second), 0),
            self.numbers[self.part.index.array[self.part.rows[indices], 2]],
        )
