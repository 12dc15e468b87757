"""How each objective orders cells, and says who won and by how much."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from optlab.analysis.entry import Entry, Row
from optlab.analysis.group import Group
from optlab.analysis.intervals import BySeed
from optlab.analysis.target import log_seconds_by_seed
from optlab.analysis.units import as_bytes, as_gap, as_loss, as_seconds

MEMORY_TIE = 0.01


@dataclass(frozen=True)
class Ranking:
    """How one objective orders cells. Lower scores are better."""

    score: Callable[[Row], float]
    by_seed: Callable[[Entry], BySeed]
    floor: float
    """A lead below this is a tie."""
    pooled: bool
    won: Callable[[Row], str]
    behind: Callable[[Row, Row], str]


def _log(value: float) -> float:
    return math.log(max(value, 1e-12))


def _by_time(group: Group, target: float) -> Ranking:
    def behind(row: Row, best: Row) -> str:
        seconds, least = row["seconds_to_target"], best["seconds_to_target"]
        return f"takes {as_seconds(seconds)} to reach the target, against {as_seconds(least)}"

    return Ranking(
        score=lambda row: _log(row["seconds_to_target"]),
        by_seed=lambda entry: log_seconds_by_seed(entry, target),
        floor=group.speed_floor,
        pooled=True,
        won=lambda row: (
            f"reaches a loss of {as_loss(target)} soonest: "
            f"{as_seconds(row['seconds_to_target'])}, at step {row['steps_to_target']:,}"
        ),
        behind=behind,
    )


def by_steps(group: Group, target: float) -> Ranking:
    return Ranking(
        score=lambda row: row["steps_to_target"],
        by_seed=lambda entry: {},
        floor=0,
        pooled=False,
        won=lambda row: (
            f"reaches a loss of {as_loss(target)} first, at step {row['steps_to_target']:,}"
        ),
        behind=lambda row, best: (
            f"takes {row['steps_to_target']:,} steps, against {best['steps_to_target']:,}"
        ),
    )


def _by_loss(group: Group, target: float) -> Ranking:
    return Ranking(
        score=lambda row: row["val_loss"],
        by_seed=lambda entry: entry.losses,
        floor=group.min_effect.loss,
        pooled=False,
        won=lambda row: f"ends at the lowest loss: {as_loss(row['val_loss'])}",
        behind=lambda row, best: (
            f"ends at {as_loss(row['val_loss'])} ({as_gap(row['val_loss'] - best['val_loss'])})"
        ),
    )


def _by_throughput(group: Group, target: float) -> Ranking:
    def seconds(row: Row) -> float:
        """Per sample, since a step on several ranks takes more of them."""
        return 1 / row["samples_per_second"] if row["samples_per_second"] else row["step_seconds"]

    return Ranking(
        score=lambda row: _log(seconds(row)),
        by_seed=lambda entry: entry.log_times,
        floor=group.speed_floor,
        pooled=True,
        won=lambda row: f"is the fastest: {as_seconds(row['step_seconds'])} a step",
        behind=lambda row, best: f"takes {seconds(row) / seconds(best):.2f} times as long",
    )


def _by_memory(group: Group, target: float) -> Ranking:
    return Ranking(
        score=lambda row: _log(row["peak_bytes"]),
        by_seed=lambda entry: {},
        floor=math.log1p(MEMORY_TIE),
        pooled=False,
        won=lambda row: f"needs the least memory: {as_bytes(row['peak_bytes'])} at its peak",
        behind=lambda row, best: (
            f"needs {as_bytes(row['peak_bytes'])}, against {as_bytes(best['peak_bytes'])}"
        ),
    )


SCALES = {"time": _by_time, "loss": _by_loss, "throughput": _by_throughput, "memory": _by_memory}
