"""What the HTML report says first: one sentence, and tiles with the same figures."""

from dataclasses import dataclass

from optlab.analysis.entry import Entry, Row
from optlab.analysis.fitting import over_budget
from optlab.analysis.group import Group
from optlab.analysis.recommend import Recommendation, recommend
from optlab.analysis.rows import on_seeds
from optlab.analysis.units import as_bytes, as_loss, as_seconds, counted, digits

_MOST_RANKED = 64 * 64
"""Cells times memory limits. Beyond it, ranking at every limit would slow the report."""


@dataclass(frozen=True)
class Tile:
    title: str
    value: str
    label: str
    rivals: list[str]
    """The cells that it is not clearly ahead of."""


def headline(advice: Recommendation) -> str:
    """The verdict as one sentence that holds its own conditions and doubts."""
    winner = advice.winner
    if winner is None:
        return advice.verdict
    row = _ranked(advice).row
    if _to_target(advice) and row["steps_to_target"] == 0:
        return (
            f"The untrained model already has a loss of {as_loss(row['target_loss'])} or less, so "
            "nothing is ranked: train for longer, or set a lower --target-loss."
        )
    conditions = _conditions(advice)
    opening = " and ".join(filter(None, [", ".join(conditions[:-1]), *conditions[-1:]]))
    opening = opening and f"{opening[0].upper()}{opening[1:]}, "
    return f"{opening}{winner.label} {_claim(advice)}{_doubts(advice)}."


def _ranked(advice: Recommendation) -> Entry:
    entry = advice.as_ranked or advice.winner
    assert entry
    return entry


def _to_target(advice: Recommendation) -> bool:
    return advice.objective == "time" and not advice.search


def _conditions(advice: Recommendation) -> list[str]:
    group, ranked = advice.group, _ranked(advice)
    found = (
        [f"within {as_bytes(advice.memory_bytes)}"] if advice.search and advice.memory_bytes else []
    )
    if advice.search or len(group.ok) == 1:
        return found
    optimizers = {e.cell.labels["optimizer"] for e in group.ok if e.cell and e.losses}
    if len(optimizers) > 1 and not any(entry.tuning for entry in group.ok):
        found.append("without tuning")
    if any(len(entry.seeds) > len(ranked.seeds) for entry in advice.contenders):
        found.append(f"on the {counted(len(ranked.seeds), 'seed')} that the cells share")
    elif len(ranked.seeds) == 1 and ranked.cell:
        found.append("on one seed")
    fitting = (entry for entry in group.ok if not over_budget(entry.row, advice.memory_bytes))
    untimed = [entry for entry in fitting if group.why_untimed(entry)]
    if untimed and advice.objective != "loss" and not group.why_untimed(ranked):
        kind = "emulated cell" if all(entry.emulated for entry in untimed) else "unranked cell"
        found.append(f"apart from {counted(len(untimed), kind)}")
    return found


def _claim(advice: Recommendation) -> str:
    group, ranked = advice.group, _ranked(advice)
    row, baseline = ranked.row, _baseline_row(advice)
    if advice.search:
        return _search_claim(advice)
    if len(group.ok) == 1 and not group.given_target_loss:
        loss = "" if row["val_loss"] is None else f"ends at a loss of {as_loss(row['val_loss'])}"
        step = row["step_seconds"] and f"takes {as_seconds(row['step_seconds'])} a step"
        return " and ".join(filter(None, [loss, step])) or "ran"
    if advice.objective == "loss":
        budget = f" in {as_seconds(group.equal_seconds)} of training" if group.equal_seconds else ""
        claim = f"reaches the lowest loss{budget}, {_figure(advice, row)}"
    elif advice.objective == "throughput":
        claim = f"is the fastest, at {_figure(advice, row)}{' a step' * _same_batch(group)}"
    else:
        ours = advice.target and advice.target.by_seed == group.baseline.losses
        loss = as_loss(row["target_loss"])
        took = _figure(advice, row)
        if ours and baseline and (theirs := _figure(advice, baseline)):
            return f"reaches the baseline's final loss ({loss}) first, in {took} against {theirs}"
        if ours and advice.winner is group.baseline:
            return f"(the baseline) reaches its final loss of {loss} first, in {took}"
        claim = f"reaches a loss of {loss} first, in {took}"
    if baseline and (theirs := _figure(advice, baseline)):
        claim += f" against {theirs} for {group.baseline.label}"
    return claim


def _baseline_row(advice: Recommendation) -> Row | None:
    """On the winner's seeds, if the baseline is another cell and can be compared."""
    group, seeds = advice.group, _ranked(advice).seeds
    baseline = group.baseline
    if baseline is advice.winner or not baseline.comparable or not seeds <= baseline.seeds:
        return None
    if advice.objective != "loss" and group.why_untimed(baseline):
        return None
    view = on_seeds(baseline, seeds)
    return view.row | group.reach(view, advice.target)


def _same_batch(group: Group) -> bool:
    return len({entry.samples[0].samples_per_step for entry in group.ok}) == 1


def _figure(advice: Recommendation, row: Row) -> str | None:
    """What the objective ranks by. The sentence and the tiles both write it with this."""
    if advice.objective == "memory":
        return as_bytes(row["peak_bytes"])
    if advice.objective == "loss" or advice.search:
        return None if row["val_loss"] is None else as_loss(row["val_loss"])
    if advice.objective == "throughput":
        rate = not _same_batch(advice.group) and row["samples_per_second"]
        return f"{digits(rate)} samples a second" if rate else _step(advice.group, row)
    if row["steps_to_target"] is None:
        return None
    if advice.group.why_untimed(_ranked(advice)):
        return counted(row["steps_to_target"], "step")
    return as_seconds(row["seconds_to_target"])


def _step(group: Group, row: Row) -> str:
    return as_seconds(row["step_seconds"]) + " a step" * (not _same_batch(group))


def _search_claim(advice: Recommendation) -> str:
    search, baseline = advice.search, advice.group.baseline
    assert search
    equal = "at equal time" if search.equal_time else "at equal steps"
    if advice.winner is baseline:
        return f"stays the choice, as no candidate was shown to beat it {equal}"
    if search.speedup and baseline.row.get("val_loss") is not None:
        low, high = search.speedup.low, search.speedup.high
        interval = f" (95% interval {digits(low)} to {digits(high)})" if low and high else ""
        loss, ratio = as_loss(baseline.row["val_loss"]), digits(search.speedup.value)
        return f"is {ratio} times as fast as tuned {baseline.label}{interval} to a loss of {loss}"
    return f"is the choice {equal}, with a loss of {_figure(advice, _ranked(advice).row)}"


def _doubts(advice: Recommendation) -> str:
    def few(cells: list[Entry]) -> str:
        labels = [entry.label for entry in cells]
        return " and ".join(labels) if len(labels) <= 2 else f"{len(labels):,} other cells"

    doubts = []
    if advice.open:
        doubts.append(f"{few(list(advice.open))} could still win")
    elif advice.ties:
        doubts.append(
            f"{few(advice.ties)} {'does' if len(advice.ties) == 1 else 'do'} about as well"
        )
    row = _ranked(advice).row
    if _to_target(advice):
        # Being first to one loss says little if a slower cell ends clearly lower.
        by_loss = recommend(advice.group, "loss", advice.memory_bytes)
        lowest = by_loss.as_ranked
        if lowest and advice.winner in by_loss.lost:
            doubts.append(f"{lowest.label} ends at a lower loss ({_figure(by_loss, lowest.row)})")
    if advice.stop_step:
        doubts.append(f"its loss rises again after step {advice.stop_step:,}")
    elif row["best_step"] == 0 and row["val_loss"] > row["best_val_loss"]:
        doubts.append("it ends above its untrained loss")
    return f", but {', and '.join(doubts)}" if doubts else ""


def tiles(advice: Recommendation) -> list[Tile]:
    """The best cell for each objective, the headline's first."""
    group = advice.group
    if len(group.ok) < 2:
        return []
    answers = {advice.objective: advice}
    for objective in ("loss", "throughput", "memory"):
        if objective not in answers and not (advice.search and objective == "loss"):
            answers[objective] = recommend(group, objective)
    return [tile for answer in answers.values() if (tile := _tile(answer))]


def _tile(advice: Recommendation) -> Tile | None:
    if advice.winner is None:
        return None
    row = _ranked(advice).row
    value = _figure(advice, row)
    if advice.search:
        title, speedup = "Final loss", advice.search.speedup
        if speedup and advice.winner is not advice.group.baseline:
            title, value = "Speed-up to the baseline's loss", f"{digits(speedup.value)}x"
    elif advice.objective == "time":
        title = f"First to a loss of {as_loss(row['target_loss'])}"
        value = value if row["steps_to_target"] else None
    else:
        titles = {
            "loss": "Lowest final loss",
            "throughput": "Fastest",
            "memory": "Least peak memory",
        }
        title = titles[advice.objective]
        title += " step" * (advice.objective == "throughput" and _same_batch(advice.group))
    rivals = [entry.label for entry in advice.contenders[1:]]
    return Tile(title, value, advice.winner.label, rivals) if value else None


def headlines_by_memory(advice: Recommendation) -> list[tuple[int, str]]:
    """For each size that some cell needs, smallest first, the headline if no more is allowed."""
    group = advice.group
    sizes = sorted({size for entry in group.ok if (size := entry.row["needed_bytes"])})
    if advice.search or len(sizes) * len(group.entries) > _MOST_RANKED:
        return []
    target = group.given_target_loss
    return [(size, headline(recommend(group, "time", size, target))) for size in sizes]
