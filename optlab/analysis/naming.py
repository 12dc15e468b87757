"""Naming several cells in a sentence, without repeating what their labels share."""

from collections import Counter
from collections.abc import Iterable

from optlab.analysis.entry import Entry
from optlab.analysis.units import listing


def name_cells(cells: Iterable[Entry], among: Iterable[Entry], most: int = 6) -> str:
    """Their labels; or `every cell with tf32`, where they include all of `among` with that part."""
    left = {entry.label: entry.label.split(" / ") for entry in cells}
    others = [entry.label for entry in among if entry.label not in left]
    if len(left) > 2 and not others:
        return "every cell"
    elsewhere = {part for label in others for part in label.split(" / ")}
    shared = []
    while counts := Counter(x for parts in left.values() for x in parts if x not in elsewhere):
        [(part, count)] = counts.most_common(1)
        if count == 1:
            break
        shared.append(part)
        left = {label: parts for label, parts in left.items() if part not in parts}
    whole = [f"every cell with {' or '.join(shared)}"] if shared else []
    return listing([*whole, *left], most)
