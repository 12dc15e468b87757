"""How well a cell used its device, and whether its step time is the device's at all."""

from collections.abc import Iterator, Sequence

from optlab.analysis.entry import Entry, Row
from optlab.analysis.naming import name_cells

KEYS = ("tflops_per_second", "matmul_peak_share", "enqueue_seconds", "host_bound_share", "bound_by")
_DATA_SHARE = 0.25
_ENQUEUE_SHARE = 0.8
_HOST_BOUND_SHARE = 0.5


def utilization(timing: Row, step_seconds: float | None, data_share: float | None) -> Row:
    """The row keys, from the means of the stored fields."""
    if not step_seconds:
        return dict.fromkeys(KEYS)
    rate = timing["flops_per_step"] and timing["flops_per_step"] / step_seconds
    peak = timing["matmul_flops_per_second"]
    return {
        "tflops_per_second": rate and rate / 1e12,
        "matmul_peak_share": rate / peak if rate and peak else None,
        "enqueue_seconds": timing["enqueue_seconds"],
        "host_bound_share": timing["host_bound_share"],
        "bound_by": _bound_by(timing, step_seconds, data_share),
    }


def _bound_by(timing: Row, step_seconds: float, data_share: float | None) -> str | None:
    host_bound = (timing["enqueue_seconds"] or 0) >= _ENQUEUE_SHARE * step_seconds
    # The host is also slow when it waits for a busy device, which only events can tell apart.
    if timing["host_bound_share"] is not None:
        host_bound = host_bound and timing["host_bound_share"] >= _HOST_BOUND_SHARE
    if data_share is None and host_bound:
        data_share = (timing["host_data_seconds"] or 0) / step_seconds
    if (data_share or 0) >= _DATA_SHARE:
        return "data"
    return "launches" if host_bound else None


def warnings_on(entries: Sequence[Entry]) -> Iterator[str]:
    def bound_by(cause: str) -> str:
        return name_cells((each for each in entries if each.row["bound_by"] == cause), entries)

    if labels := bound_by("launches"):
        yield (
            f"Launch-bound: {labels}. The device waited for the host to launch kernels, so this "
            "ranking of speeds is not the device's. Use a larger batch or a wider model."
        )
    if labels := bound_by("data"):
        yield (
            f"Data-bound: {labels}. Waiting for batches took a quarter of each step or more, "
            "which hides differences in speed. Raise train.workers, or make loading cheaper."
        )
