"""The sentences that every format of the report shares."""

from pathlib import Path

from optlab.analysis.comparison import Comparison
from optlab.analysis.entry import Row
from optlab.analysis.group import Group
from optlab.analysis.target import Target
from optlab.analysis.units import as_loss, counted


def suite_name(group: Group) -> str:
    """The suites that asked for a group's cells, or else where they were read from."""
    names = (e.run.name if e.run else Path(e.source).resolve().name for e in group.entries)
    return ", ".join(dict.fromkeys(names))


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


def legend(group: Group, target: bool = True) -> str:
    calls = {entry.row[key] for entry in group.ok for key in ("loss_call", "speed_call")}
    effect = group.min_effect
    within = f"{effect.loss} in loss, {effect.speed * 100:g}% in speed"
    sentences = [
        f"'same' is within min_effect ({within})." * ("same" in calls),
        "'unclear' needs more evidence." * ("unclear" in calls),
        describe_target(group.target if target else None),
    ]
    return " ".join(filter(None, sentences))


def describe_target(target: Target | None) -> str | None:
    if target is None:
        return None
    source = f", where {target.source} ends" if target.source else ""
    return f"The target loss is {as_loss(target.loss)}{source}."
