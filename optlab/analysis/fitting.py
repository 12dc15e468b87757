"""The memory that a device must have for a cell, and whether a budget allows it."""

from collections.abc import Iterable, Mapping
from typing import Any

from optlab.analysis.units import as_bytes

_PHASES = {"the build": "build_", "training": "", "evaluation": "eval_"}
"""With the prefix of each one's row keys."""


def _known(row: Mapping[str, Any], key: str) -> dict[str, int]:
    sizes = {phase: row.get(prefix + key) for phase, prefix in _PHASES.items()}
    return {phase: size for phase, size in sizes.items() if size is not None}


def needed_bytes(row: Mapping[str, Any]) -> int | None:
    """The most reserved in any phase, plus the context. What was not measured is left out.

    The peaks of tensors are a floor, since they include paged state and TensorRT's engines.
    """
    if row.get("peak_bytes") is None:
        return None
    reserved = max(_known(row, "reserved_bytes").values(), default=0)
    return max(reserved + (row.get("context_bytes") or 0), *_known(row, "peak_bytes").values())


def _joined(phases: Mapping[str, int]) -> str:
    *first, last = (phase for phase in _PHASES if phase in phases)
    return f"{', '.join(first)} and {last}" if first else last


def figure_used(row: Mapping[str, Any]) -> str:
    """What a row's `needed_bytes` is made of, in words."""
    reserved, peaks = _known(row, "reserved_bytes"), _known(row, "peak_bytes")
    if not reserved:
        return f"the peak of tensors in {_joined(peaks)}"
    context = "plus" if row.get("context_bytes") is not None else "without"
    return f"the most reserved in {_joined(peaks | reserved)}, {context} the CUDA context"


def figures_used(rows: Iterable[Mapping[str, Any]]) -> str | None:
    """A sentence on what a budget was compared with."""
    used = dict.fromkeys(figure_used(row) for row in rows if needed_bytes(row) is not None)
    if not used:
        return None
    return f"The budget is compared with needed_bytes: {'; for other cells, '.join(used)}."


def over_budget(row: Mapping[str, Any], budget: int | None) -> str | None:
    """Why a cell does not fit, if it does not."""
    needed = needed_bytes(row)
    if budget is None or (needed is not None and needed <= budget):
        return None
    if needed is None:
        return "its peak memory was not measured, so it may not fit"
    return f"needs {as_bytes(needed)}, which is {as_bytes(needed - budget)} over the budget"
