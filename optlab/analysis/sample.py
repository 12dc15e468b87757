"""A compact summary of one result, small enough to keep 10,000 in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from optlab.catalog.host import Host
from optlab.schema.result import Memory, Provenance, Result, Timing

TRAIN_POINTS = 120
UTILIZATION_KEYS = (
    *("enqueue_seconds", "host_data_seconds", "host_bound_share"),
    *("flops_per_step", "matmul_flops_per_second"),
)
MEMORY_KEYS = tuple(key for key in Memory.model_fields if key != "state_bytes_by_dtype")


class Curve(NamedTuple):
    """Values against steps, with NaN where a value was not finite."""

    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, steps: Sequence[int], values: Sequence[float | None]) -> "Curve":
        size = min(len(steps), len(values))
        return cls(np.array(steps[:size], dtype=np.int64), np.array(values[:size], dtype=float))

    def averaged(self, points: int) -> "Curve":
        """At most `points` means of consecutive values, each placed at its middle step."""
        if len(self.steps) <= points:
            return self
        edges = np.linspace(0, len(self.steps), points + 1).astype(int)
        means = np.add.reduceat(self.values, edges[:-1]) / np.diff(edges)
        return Curve(self.steps[(edges[:-1] + edges[1:]) // 2], means)

    def first_at_or_below(self, target: float) -> int | None:
        hits = np.flatnonzero(self.values <= target)
        return int(self.steps[hits[0]]) if len(hits) else None


class Scatter(NamedTuple):
    """The variation between the timed blocks of one process, relative to its step time."""

    blocks: int
    error: float
    """The standard error of the mean."""
    robust_error: float
    """The same from the median absolute deviation, which is robust to periodic costs."""

    @classmethod
    def of(cls, blocks: Sequence[tuple[int, float]]) -> "Scatter | None":
        timed = [(steps, seconds) for steps, seconds in blocks if steps > 0 and seconds > 0]
        if len(timed) < 2:
            return None
        counts, times = zip(*timed, strict=True)
        mean = sum(times) / sum(counts)
        relative = [seconds / steps / mean for steps, seconds in timed]
        squares = sum(steps * (x - 1) ** 2 for steps, x in zip(counts, relative, strict=True))
        error = math.sqrt(squares / (len(timed) - 1) / sum(counts))
        middle = median(relative)
        deviation = 1.4826 * median(abs(x - middle) for x in relative)
        return cls(len(timed), error, deviation / math.sqrt(len(timed)))


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    """One process's measurements."""

    seed: int | None = None
    status: str = "ok"
    reason: str | None = None
    stopped_from_outside: bool = False
    finished_at: datetime | None = None
    hardware: str | None = None
    host: Host | None = None
    provenance: Provenance | None = None
    inputs: dict[str, str] = field(default_factory=dict)
    emulated: bool = False
    lr: float | None = None
    val_loss: float | None = None
    step_seconds: float | None = None
    samples_per_step: float | None = None
    tokens_per_step: float | None = None
    scatter: Scatter | None = None
    shares: dict[str, float] = field(default_factory=dict)
    utilization: dict[str, float | None] = field(default_factory=dict)
    memory: dict[str, int | None] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    """The figures and metrics that only some cells have."""
    metrics: tuple[str, ...] = ()
    """The keys of `extras` that are the workload's metrics."""
    curves: dict[str, Curve] = field(default_factory=dict)
    """The validation curves and a thinned train_loss; on request, every curve in full."""
    evidence: tuple[tuple[str, str, str, bool], ...] = ()
    notes: tuple[str, ...] = ()
    checkpointed: tuple[str, ...] = ()
    """The modules whose activations it recomputed."""
    step_needs: tuple[str, ...] = ()
    """What a user's optimizer needed: a `closure`, `gradients` before it, or their `graph`."""


def summarize(result: Result, whole_curves: bool, hosts: dict[str, Host]) -> Sample:
    """A result's sample. `hosts` lets all samples from one machine share one description."""
    timing = result.timing or Timing(samples_per_step=0)
    memory = result.memory or Memory()
    curves = {
        name: Curve.of(series.steps, series.values)
        for name, series in result.curves.items()
        if whole_curves or name.startswith("val_")
    }
    if "val_loss" not in curves and result.val_loss is not None:
        curves["val_loss"] = Curve.of([result.trial.cell.train.steps], [result.val_loss])
    if result.losses:
        train = Curve(np.arange(1, len(result.losses) + 1), np.array(result.losses, dtype=float))
        curves["train_loss"] = train if whole_curves else train.averaged(TRAIN_POINTS)
    metrics = {
        f"metric_{key}" if key in result.figures else key: value
        for key, value in result.metrics.items()
    }
    host = result.host and hosts.setdefault(repr(result.host), result.host)
    return Sample(
        seed=result.trial.seed,
        status=result.status,
        reason=result.reason,
        stopped_from_outside=result.stopped_from_outside,
        finished_at=result.finished_at,
        hardware=host.hardware if host else None,
        host=host,
        provenance=result.provenance,
        inputs=result.inputs,
        emulated=result.emulated,
        lr=result.lr,
        val_loss=result.val_loss,
        step_seconds=timing.step_seconds if (timing.step_seconds or 0) > 0 else None,
        samples_per_step=timing.samples_per_step or None,
        tokens_per_step=timing.tokens_per_step,
        scatter=Scatter.of(timing.blocks),
        shares=timing.shares,
        utilization={key: getattr(timing, key) for key in UTILIZATION_KEYS},
        memory={key: getattr(memory, key) for key in MEMORY_KEYS},
        extras=metrics | result.figures,
        metrics=tuple(metrics),
        curves=curves,
        evidence=tuple((e.technique, e.claim, e.observed, e.holds) for e in result.evidence),
        notes=tuple(result.notes),
        checkpointed=tuple(result.details.get("checkpointing", ())),
        step_needs=tuple(result.details.get("step_needs", ())),
    )
