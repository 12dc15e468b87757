"""Which cell to use: the winner within a budget, its ties, and why each other cell lost."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from optlab.analysis.entry import Entry, Row
from optlab.analysis.group import Group
from optlab.analysis.intervals import paired_gap, pooled_variance
from optlab.analysis.objectives import SCALES, Ranking, by_steps
from optlab.analysis.target import default_target, reach
from optlab.analysis.units import as_bytes, as_loss, listing

Objective = Literal["time", "loss", "throughput", "memory"]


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
    near_misses: list[Entry] = field(default_factory=list)
    """Cells that missed the target, though their final loss cannot be told from the winner's."""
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
        openings = {
            "Too close to call against it": self.ties,
            "Short of the target, but not clearly worse in loss": self.near_misses,
        }
        named = {start: listing(e.label for e in cells) for start, cells in openings.items()}
        return " ".join(f"{start}: {labels}." for start, labels in named.items() if labels) or None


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
    missed = [entry for entry in timed if entry in out and entry.losses]

    if objective == "time" and cells and all(map(group.why_untimed, cells)):
        advice.notes.append("No cell that reaches the target has a ranked speed, so steps decide.")
        scale = by_steps(group, target_loss or 0.0)
    else:
        cells = keep(cells, lambda entry: _unmeasured(group, objective, entry))
        scale = SCALES[objective](group, target_loss or 0.0)
    if cells:
        _rank(advice, cells, scale)
        if objective == "time" and any(advice.row(e)["steps_to_target"] == 0 for e in cells):
            advice.verdict += (
                " The untrained model already meets that target, so this ranks nothing: train for "
                "longer, or set a lower --target-loss."
            )
        advice.near_misses = _tied_in_loss(advice, missed, len(fitting) - 1)
    else:
        advice.verdict = _no_winner(advice, ok, fitting)
    order = sorted(out, key=lambda e: (not e.ok, e.row["val_loss"] is None, e.row["val_loss"]))
    advice.lost |= {entry: out[entry] for entry in order}
    return advice


def _rank(advice: Recommendation, cells: list[Entry], scale: Ranking) -> None:
    def order(entry: Entry) -> tuple[float, float]:
        return scale.score(advice.row(entry)), entry.row["val_loss"] or 0.0

    winner, *others = sorted(cells, key=order)
    best = advice.row(winner)
    values = {entry: scale.by_seed(entry) for entry in cells}
    pooled = pooled_variance(list(values.values())) if scale.pooled else None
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


def _tied_in_loss(advice: Recommendation, cells: list[Entry], comparisons: int) -> list[Entry]:
    best, floor = advice.winner.losses if advice.winner else {}, advice.group.min_effect.loss
    gaps = {entry: paired_gap(entry.losses, best, comparisons) for entry in cells}
    tied = [entry for entry, gap in gaps.items() if gap and gap.call(floor) == "tie"]
    return sorted(tied, key=lambda entry: entry.row["val_loss"])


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
