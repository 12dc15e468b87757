"""The table columns, and how each value is formatted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from optlab.analysis.entry import Row
from optlab.analysis.group import Group
from optlab.analysis.intervals import MOST_SEEDS
from optlab.analysis.rows import KEYS, figure_key
from optlab.analysis.units import as_bytes, as_gap, as_loss, as_ratio, as_seconds, digits

_SPEED_CALLS = {"better": "faster", "worse": "slower"}


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    write: Callable[[Row], str]
    help: str = ""
    verdict_key: str | None = None
    """The row key that says whether this figure is better, worse, the same or unclear."""


def _figure(key: str, title: str, form: Callable[[Any], str], help: str, **more: Any) -> Column:
    return Column(key, title, lambda r: "" if r.get(key) is None else form(r[key]), help, **more)


def _count(value: float) -> str:
    return f"{value:,.0f}" if value == round(value) and abs(value) < 1e12 else digits(value)


def _percent(share: float) -> str:
    return f"{share:.1%}"


def _loss_gap(row: Row) -> str:
    if row["loss_gap"] is None:
        return "baseline" if row["loss_call"] and row["val_loss"] is not None else ""
    return f"{as_gap(row['loss_gap'], row['val_loss'])} {row['loss_call'] or ''}".strip()


def _speedup(row: Row) -> str:
    if row["speed_call"] == "baseline":
        return "baseline"
    call = "emulated" if row["emulated"] else _SPEED_CALLS.get(row["speed_call"], row["speed_call"])
    if row["speedup"] is None:
        return call if call and row["step_seconds"] else ""
    return f"{as_ratio(row['speedup'])} {call or ''}".strip()


def _best(row: Row) -> str:
    """Shown only for a cell whose loss rose again."""
    best, last = row["best_val_loss"], row["val_loss"]
    if best is None or last is None or as_loss(best) == as_loss(last):
        return ""
    return f"{as_loss(best)} at {row['best_step']:,}"


def _to_target(row: Row) -> str:
    if row["seconds_to_target"] is not None:
        ratio = row["time_to_target_ratio"]
        return as_seconds(row["seconds_to_target"]) + (f", {as_ratio(ratio)}" if ratio else "")
    missed = row["target_loss"] is not None and row["steps_to_target"] is None
    return "never" if missed and row["val_loss"] is not None else ""


def _needed(row: Row) -> str:
    needed = row["needed_bytes"]
    return as_bytes(needed) if needed and needed > row["peak_bytes"] else ""


def _payoff(row: Row) -> str:
    steps = row["compile_payoff_steps"]
    return "" if steps is None else f"step {steps:,}"


def interval(row: Row, key: str) -> str:
    """The 95% interval of `loss_gap` or `speedup`, where it has one."""
    low, high = row.get(f"{key}_low"), row.get(f"{key}_high")
    if low is None or high is None:
        return ""
    if key == "loss_gap":
        return f"{as_gap(low, row['val_loss'])} to {as_gap(high, row['val_loss'])}"
    return f"{digits(low)}x to {digits(high)}x"


def with_interval(column: Column, row: Row) -> str:
    bounds = interval(row, column.key)
    return f"{column.write(row)} ({bounds})" if bounds else column.write(row)


def seeds_needed(column: Column, row: Row) -> str:
    """For an unclear figure, about how many seeds would settle it."""
    if not column.verdict_key or row.get(column.verdict_key) != "unclear":
        return ""
    seeds = row[column.verdict_key.replace("_call", "_seeds_needed")]
    return f"about {seeds} seeds" if seeds else f"over {MOST_SEEDS} seeds"


COLUMNS = (
    _figure("val_loss", "loss", as_loss, "Final validation loss, averaged over seeds"),
    Column(
        "loss_gap",
        "loss gap",
        _loss_gap,
        "Paired difference from the baseline",
        verdict_key="loss_call",
    ),
    _figure("step_seconds", "step", as_seconds, "Time of one step, in the steady state"),
    Column(
        "speedup",
        "speed",
        _speedup,
        "Throughput as a multiple of the baseline's",
        verdict_key="speed_call",
    ),
    _figure("peak_bytes", "peak", as_bytes, "The most tensor memory on one device"),
    Column("needed_bytes", "needs", _needed, "What the device must have, where that is more"),
    _figure("state_bytes", "state", as_bytes, "Optimizer state, with master copies"),
    Column(
        "seconds_to_target",
        "to target",
        _to_target,
        "Time to the target loss, and as a multiple of the baseline's",
    ),
    Column(
        "best_val_loss", "best loss", _best, "Where the loss rose again: its lowest, and the step"
    ),
    _figure("steps", "steps", _count, "Updates, where cells differ in their number"),
    _figure("samples_per_second", "samples/s", digits, "Over all ranks"),
    _figure("tflops_per_second", "TFLOP/s", digits, "The model's forward and backward arithmetic"),
    _figure("matmul_peak_share", "of peak", _percent, "TFLOP/s over a large matmul's in its dtype"),
    _figure("enqueue_seconds", "enqueue", as_seconds, "The host's time to issue one step"),
    _figure("lr", "lr", lambda lr: f"{lr:.3g}", "The peak learning rate"),
    _figure("compile_cold_seconds", "compile", as_seconds, "Compile time with an empty cache"),
    _figure("compile_warm_seconds", "cached", as_seconds, "Compile time with a filled cache"),
    Column("compile_payoff_steps", "pays off", _payoff, "Where compiling has won back its time"),
    _figure("skipped_steps", "skipped", _count, "Steps that an fp16 overflow skipped"),
    _figure("lost_update_share", "lost updates", _percent, "Weight updates lost to rounding"),
    _figure("fp8_matmul_share", "in fp8", _percent, "Share of the matmul work that ran in FP8"),
    _figure("int8_matmul_share", "in int8", _percent, "Share of the matmul work that ran in int8"),
    _figure("ranks", "ranks", _count, "Processes that trained together"),
    _figure("scaling_efficiency", "scaling", _percent, "Throughput per rank, against one process"),
    _figure("latency_p50_seconds", "p50", as_seconds, "Median latency"),
    _figure("latency_p90_seconds", "p90", as_seconds, "90th percentile of latency"),
    _figure("latency_p99_seconds", "p99", as_seconds, "99th percentile of latency"),
    _figure("output_error", "error", lambda x: f"{x:.2g}", "Relative error against eager fp32"),
    _figure("bytes_per_parameter", "B/param", digits, "State bytes for each trained parameter"),
    _figure("bandwidth_share", "bandwidth", _percent, "Share of the measured copy bandwidth"),
    _figure("accuracy", "accuracy", _percent, "On the validation data"),
    _figure("perplexity", "ppl", digits, "Perplexity on the validation data"),
)
_KNOWN = {column.key for column in COLUMNS}.union(KEYS)


def metric_column(key: str) -> Column:
    known = (column for column in COLUMNS if column.key == key)
    return next(known, _figure(key, key, lambda value: f"{value:.4g}", ""))


def metric_columns(group: Group, rows: Sequence[Row]) -> list[Column]:
    """The workload's metrics, but for perplexity, which only restates the loss."""
    names = (name for entry in group.ok for sample in entry.samples for name in sample.metrics)
    wanted = (metric_column(figure_key(name)) for name in dict.fromkeys(names))
    return [each for each in wanted if each.key != "perplexity" and any(map(each.write, rows))]


def columns_for(rows: Sequence[Row]) -> list[Column]:
    """The columns in which any of these rows has something to show."""
    same_steps = len({row["steps"] for row in rows}) == 1
    wanted = (column for column in COLUMNS if not (column.key == "steps" and same_steps))
    return [column for column in wanted if any(map(column.write, rows))]


def other_figures(row: Row) -> dict[str, str]:
    """The metrics that have no column, formatted by the unit in their name."""
    forms = {"seconds": as_seconds, "bytes": as_bytes, "share": _percent}
    return {
        key: forms.get(key.rpartition("_")[2], _count)(value)
        for key, value in row.items()
        if key not in _KNOWN and value is not None
    }
