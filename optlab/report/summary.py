"""The sentences that every format of the report shares."""

from collections import defaultdict

from optlab.analysis.comparison import Comparison
from optlab.analysis.entry import Row
from optlab.analysis.group import Group
from optlab.analysis.units import as_loss, counted


def subtitle(group: Group) -> str:
    seeds = sorted({len(entry.samples) for entry in group.ok if entry.cell})
    parts = [f"{len(group.ok):,} of {counted(len(group.entries), 'cell')} ok"]
    if seeds:
        parts.append(f"{seeds[0]} to " * (len(seeds) > 1) + counted(seeds[-1], "seed"))
    if any(entry.losses for entry in group.ok):
        tuned = {entry.row["tuned"] for entry in group.ok}
        parts.append("partly tuned" if len(tuned) > 1 else "tuned" if True in tuned else "untuned")
    return "; ".join(filter(None, [", ".join(parts), group.hardware]))


def lines(comparison: Comparison, group: Group, trials: bool) -> tuple[list[str], list[Row]]:
    """The labels and rows of a group's table."""
    if not trials:
        return [entry.label for entry in group.entries], [entry.row for entry in group.entries]
    rows = [row for row in comparison.trial_rows if row["group"] == group.baseline.group]
    seeds = ("" if row["seed"] is None else f", seed {row['seed']}" for row in rows)
    return [row["label"] + seed for row, seed in zip(rows, seeds, strict=True)], rows


def failures(group: Group) -> list[tuple[str, str, str]]:
    """Labels, status and reason of the cells that are not ok. Those with one cause share a line."""
    labels = defaultdict(list)
    for entry in group.entries:
        if not entry.ok:
            labels[entry.status, entry.reason or "no reason was recorded"].append(entry.label)
    return [(", ".join(names), status, reason) for (status, reason), names in labels.items()]


def legend(group: Group) -> str:
    sentences = []
    calls = {e.row[key] for e in group.ok for key in ("loss_vs_baseline", "speed_vs_baseline")}
    if "tie" in calls:
        sentences.append("A tie is too close to call.")
    if group.target_loss is not None:
        sentences.append(f"The target loss is {as_loss(group.target_loss)}.")
    return " ".join(sentences)
