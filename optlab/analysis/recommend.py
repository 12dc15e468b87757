"""Which cell to use: the winner within a budget, its ties, and why each other cell lost."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from optlab.analysis.entry import Entry, Row
from optlab.analysis.group import Group
from optlab.analysis.intervals import BySeed, paired_gap, pooled_spread
from optlab.analysis.target import default_target, log_seconds_by_seed, reach
from optlab.analysis.units import as_bytes, as_gap, as_loss, as_seconds, listing

Objective = Literal["time", "loss", "throughput", "memory"]
MEMORY_TIE = 0.01


@dataclass(kw_only=True)
class Recommendation:
    group: Group
    objective: Objective
    memory_bytes: int | None
    target_loss: float | None = None
    winner: Entry | None = None
    ties: list[Entry] = field(default_factory=list)
    lost: dict[Entry, str] = field(default_factory=dict)
    """The other cells, the runners-up first, each with why it lost."""
    verdict: str = ""
    notes: list[str] = field(default_factory=list)
    _rows: dict[Entry, Row] = field(default_factory=dict)

    def row(self, entry: Entry) -> Row:
        """A cell's row, for this recommendation's target."""
        if entry not in self._rows:
            same = self.target_loss in (None, self.group.target_loss)
            self._rows[entry] = entry.row if same else entry.row | reach(entry, self.target_loss)
        return self._rows[entry]

    @property
    def tie_sentence(self) -> str | None:
        labels = listing(entry.label for entry in self.ties)
        return f"Too close to call against it: {labels}." if self.ties else None


@dataclass(frozen=True)
class _Scale:
    """How one objective orders cells. Lower scores are better."""

    score: Callable[[Row], float]
    by_seed: Callable[[Entry], BySeed]
    floor: float
    pooled: bool
    won: Callable[[Row], str]
    behind: Callable[[Row, Row], str]


def recommend(
    group: Group,
    objective: Objective = "time",
    memory_bytes: int | None = None,
    target_loss: float | None = None,
) -> Recommendation:
    """Without a loss to reach, as in inference, the objective `time` means `throughput`."""
    if objective == "time" and target_loss is None and not any(e.losses for e in group.ok):
        objective = "throughput"
    advice = Recommendation(group=group, objective=objective, memory_bytes=memory_bytes)
    out: dict[Entry, str] = {}

    def keep(cells: list[Entry], fault: Callable[[Entry], str | None]) -> list[Entry]:
        out.update({entry: why for entry in cells if (why := fault(entry))})
        return [entry for entry in cells if entry not in out]

    ok = keep(group.entries, _failure)
    fitting = keep(ok, lambda entry: _over_budget(entry, memory_bytes))
    timed = [entry for entry in fitting if not group.why_untimed(entry)]
    if objective == "time" and target_loss is None:
        target_loss = default_target(timed or fitting, group.min_effect.loss)
    advice.target_loss = target_loss
    cells = keep(fitting, lambda entry: _short_of_target(advice, entry))

    if objective == "time" and cells and all(map(group.why_untimed, cells)):
        advice.notes.append("No cell that reaches the target has a ranked speed, so steps decide.")
        scale = _by_steps(advice)
    else:
        cells = keep(cells, lambda entry: _unmeasured(group, objective, entry))
        scale = _SCALES[objective](advice)
    if cells:
        _rank(advice, cells, scale)
    else:
        advice.verdict = _no_winner(advice, ok, fitting)
    order = sorted(out, key=lambda e: (not e.ok, e.row["val_loss"] is None, e.row["val_loss"]))
    advice.lost |= {entry: out[entry] for entry in order}
    return advice


def _rank(advice: Recommendation, cells: list[Entry], scale: _Scale) -> None:
    def order(entry: Entry) -> tuple[float, float]:
        return scale.score(advice.row(entry)), entry.row["val_loss"] or 0.0

    winner, *others = sorted(cells, key=order)
    best = advice.row(winner)
    values = {entry: scale.by_seed(entry) for entry in cells}
    pooled = pooled_spread(list(values.values())) if scale.pooled else None
    for entry in others:
        row = advice.row(entry)
        gap = paired_gap(values[entry], values[winner], len(others), pooled)
        lead = scale.score(row) - scale.score(best)
        unsure = gap is not None and gap.margin is not None and lead <= gap.margin
        if lead == 0 or lead < scale.floor or unsure:
            advice.ties.append(entry)
        else:
            advice.lost[entry] = scale.behind(row, best)
    budget = advice.memory_bytes
    within = f"Within {as_bytes(budget)}, " if budget else ""
    advice.winner, advice.verdict = winner, f"{within}{winner.label} {scale.won(best)}."


def _failure(entry: Entry) -> str | None:
    return None if entry.ok else ": ".join(filter(None, [entry.status, entry.reason]))


def _over_budget(entry: Entry, budget: int | None) -> str | None:
    peak = entry.row["peak_bytes"]
    if budget is None or (peak is not None and peak <= budget):
        return None
    if peak is None:
        return "its peak memory was not measured, so it may not fit"
    return f"needs {as_bytes(peak)}, which is {as_bytes(peak - budget)} over the budget"


def _short_of_target(advice: Recommendation, entry: Entry) -> str | None:
    if advice.target_loss is None or advice.row(entry)["steps_to_target"] is not None:
        return None
    band = entry.band("val_loss")
    if band is None or np.isnan(band.mean).all():
        return "has no validation loss"
    best = float(np.nanmin(band.mean))
    return f"never reached {as_loss(advice.target_loss)}; its best loss was {as_loss(best)}"


def _unmeasured(group: Group, objective: Objective, entry: Entry) -> str | None:
    if objective == "loss":
        return "has no validation loss" if entry.row["val_loss"] is None else None
    if objective == "memory":
        return None if entry.row["peak_bytes"] else "its peak memory was not measured"
    return group.why_untimed(entry)


def _no_winner(advice: Recommendation, ok: list[Entry], fitting: list[Entry]) -> str:
    if not ok:
        return "No cell is ok."
    if not fitting and advice.memory_bytes:
        sized = [entry for entry in ok if entry.row["peak_bytes"] is not None]
        least = min(sized, key=lambda entry: entry.row["peak_bytes"], default=None)
        needs = least and f" The least is {as_bytes(least.row['peak_bytes'])}, for {least.label}."
        return f"Nothing fits in {as_bytes(advice.memory_bytes)}.{needs or ''}"
    cell = "No cell that fits" if advice.memory_bytes else "No cell"
    if advice.target_loss is not None and all(_short_of_target(advice, e) for e in fitting):
        return f"{cell} reaches a loss of {as_loss(advice.target_loss)}."
    return f"{cell} can be ranked by {advice.objective}."


def _log(value: float) -> float:
    return math.log(max(value, 1e-12))


def _by_time(advice: Recommendation) -> _Scale:
    target = advice.target_loss or 0.0

    def behind(row: Row, best: Row) -> str:
        seconds, least = row["seconds_to_target"], best["seconds_to_target"]
        return f"takes {as_seconds(seconds)} to reach the target, against {as_seconds(least)}"

    return _Scale(
        score=lambda row: _log(row["seconds_to_target"]),
        by_seed=lambda entry: log_seconds_by_seed(entry, target),
        floor=advice.group.speed_floor,
        pooled=True,
        won=lambda row: (
            f"reaches a loss of {as_loss(target)} soonest: "
            f"{as_seconds(row['seconds_to_target'])}, at step {row['steps_to_target']:,}"
        ),
        behind=behind,
    )


def _by_steps(advice: Recommendation) -> _Scale:
    target = as_loss(advice.target_loss or 0.0)
    return _Scale(
        score=lambda row: row["steps_to_target"],
        by_seed=lambda entry: {},
        floor=0,
        pooled=False,
        won=lambda row: f"reaches a loss of {target} first, at step {row['steps_to_target']:,}",
        behind=lambda row, best: (
            f"takes {row['steps_to_target']:,} steps, against {best['steps_to_target']:,}"
        ),
    )


def _by_loss(advice: Recommendation) -> _Scale:
    return _Scale(
        score=lambda row: row["val_loss"],
        by_seed=lambda entry: entry.losses,
        floor=advice.group.min_effect.loss,
        pooled=False,
        won=lambda row: f"ends at the lowest loss: {as_loss(row['val_loss'])}",
        behind=lambda row, best: (
            f"ends at {as_loss(row['val_loss'])} ({as_gap(row['val_loss'] - best['val_loss'])})"
        ),
    )


def _by_throughput(advice: Recommendation) -> _Scale:
    def seconds(row: Row) -> float:
        """Per sample, since a step on several ranks takes more of them."""
        return 1 / row["samples_per_second"] if row["samples_per_second"] else row["step_seconds"]

    return _Scale(
        score=lambda row: _log(seconds(row)),
        by_seed=lambda entry: entry.log_times,
        floor=advice.group.speed_floor,
        pooled=True,
        won=lambda row: f"is the fastest: {as_seconds(row['step_seconds'])} a step",
        behind=lambda row, best: f"takes {seconds(row) / seconds(best):.2f} times as long",
    )


def _by_memory(advice: Recommendation) -> _Scale:
    return _Scale(
        score=lambda row: _log(row["peak_bytes"]),
        by_seed=lambda entry: {},
        floor=math.log1p(MEMORY_TIE),
        pooled=False,
        won=lambda row: f"needs the least memory: {as_bytes(row['peak_bytes'])} at its peak",
        behind=lambda row, best: (
            f"needs {as_bytes(row['peak_bytes'])}, against {as_bytes(best['peak_bytes'])}"
        ),
    )


_SCALES = {"time": _by_time, "loss": _by_loss, "throughput": _by_throughput, "memory": _by_memory}
