"""How each cell stands against the winner: it lost, it is as good, or it could still win."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from optlab.analysis.entry import Entry
from optlab.analysis.group import BUDGET_TOLERANCE, Group
from optlab.analysis.intervals import MOST_SEEDS, Gap, paired_gap, pooled_variance
from optlab.analysis.objectives import Ranking
from optlab.analysis.target import interpolated_seconds, seconds_at
from optlab.analysis.units import as_loss, as_seconds

FEWEST_SEEDS = 3
"""What a question that has had one seed is given next."""
_ONE_SEED_LEAD = 10
"""In multiples of min_effect, the lead that decides although one seed gives no interval."""

Remedy = Literal["time", "evaluations", "seeds", "repeat"]
"""Equal time; more frequent evaluations; more or missing seeds; a new run on a quiet machine."""


@dataclass(frozen=True)
class Standing:
    why: str
    close: bool = False
    """It cannot be told from the winner."""
    remedy: Remedy | None = None
    """What would settle it, if it could still win."""
    seeds: int = 0
    """How many seeds in all, for that remedy."""


def standings(
    group: Group, ranking: Ranking, winner: Entry, others: Sequence[Entry]
) -> dict[Entry, Standing]:
    """For cells that have the same seeds, and a score no better than the winner's."""
    gaps = _gaps(ranking, winner, others)
    return {entry: _standing(group, ranking, winner, entry, gaps[entry]) for entry in others}


def standings_by_time(
    group: Group, ranking: Ranking, winner: Entry, others: Sequence[Entry], missed: Sequence[Entry]
) -> dict[Entry, Standing]:
    """The same for time to a target, which the `missed` cells did not reach."""
    gaps = _gaps(ranking, winner, [*others, *missed])
    found = {}
    for entry in others:
        found[entry] = standing = _standing(group, ranking, winner, entry, gaps[entry])
        if _could_cross_first(group, winner, entry):
            why = f"{standing.why.partition(';')[0]}, but may have got there between evaluations"
            found[entry] = Standing(why, standing.close, "evaluations")
    longest: dict[tuple[str, ...], int] = {}
    for entry in (winner, *others, *missed):
        key = _apart_from_steps(entry)
        longest[key] = max(longest.get(key, 0), entry.row["steps"])
    for entry in missed:
        has_longer_run = entry.row["steps"] < longest[_apart_from_steps(entry)]
        found[entry] = Standing(never_reached(entry))
        if not has_longer_run:
            found[entry] = _missed(group, ranking, winner, entry, gaps[entry])
    for entry, gap in gaps.items():
        ahead = gap and gap.call(group.min_effect.log_speed) == "better"
        if ahead and found[entry].remedy == "seeds":  # which would only confirm the conflict
            why = "is behind on its mean curve, but ahead seed by seed"
            found[entry] = Standing(why, found[entry].close, "time")
    return found


def never_reached(entry: Entry) -> str:
    target, best = entry.row["target_loss"], entry.row["best_val_loss"]
    if best is None or target is None:
        return "has no validation loss"
    return f"never reached {as_loss(target)}; its best loss was {as_loss(best)}"


def _gaps(ranking: Ranking, winner: Entry, others: Sequence[Entry]) -> dict[Entry, Gap | None]:
    if ranking.by_seed is None or winner.cell is None:  # a benchmark has no seeds to add
        return dict.fromkeys(others)
    values = {entry: ranking.by_seed(entry) for entry in (winner, *others)}
    pooled = pooled_variance(list(values.values())) if ranking.timed else None
    return {e: paired_gap(values[e], values[winner], len(others), pooled) for e in others}


def _standing(
    group: Group, ranking: Ranking, winner: Entry, entry: Entry, gap: Gap | None
) -> Standing:
    why, effect = ranking.behind(entry.row, winner.row), ranking.min_effect(winner.row)
    noise = group.noise.level if ranking.timed else 0.0
    lead = ranking.score(entry.row) - ranking.score(winner.row)
    close = lead == 0 or lead < max(effect, noise)
    if group.equal_seconds and not ranking.timed and _short_of_budget(winner, entry) and gap:
        return _had_less_time(why, winner, entry, close)
    if gap is None:
        return Standing(why, close)
    if ranking.bias and effect <= lead < ranking.bias(winner, entry):
        return _had_less_time(why, winner, entry, close=True)
    if gap.margin is None:
        if close or lead < _ONE_SEED_LEAD * effect:
            return Standing(f"{why}; one seed cannot tell them apart", close, "seeds", FEWEST_SEEDS)
        return Standing(why)
    call = gap.call(effect, noise)
    if call == "worse" or (not close and gap.smallest > max(_ONE_SEED_LEAD * effect, noise)):
        return Standing(why)  # Uneven seeds widen the interval, even when each is far behind.
    if call == "same":
        return Standing(f"{why}; the same, within min_effect", close=True)
    if gap.mean - gap.margin < -effect:
        return _needing_seeds(f"{why}; unclear", gap, effect, close=True)
    if gap.mean - noise < -effect:
        return Standing(f"{why}; unclear, as the machine was too noisy", True, "repeat")
    return Standing(f"{why}; unclear, but at best the same", close=True)


def _had_less_time(why: str, winner: Entry, entry: Entry, close: bool) -> Standing:
    times = f"trained for {_had(entry)}, against {_had(winner)}"
    return Standing(f"{why}, but {times}", close, "repeat")


def _missed(
    group: Group, ranking: Ranking, winner: Entry, entry: Entry, gap: Gap | None
) -> Standing:
    why, took = never_reached(entry), winner.row["seconds_to_target"]
    had = seconds_at(entry, entry.row["steps"])
    if had < took and (not group.equal_seconds or _short_of_budget(winner, entry)):
        why += f", but it had only {_had(entry)}, and {winner.label} took {as_seconds(took)}"
        return Standing(why, remedy="repeat" if group.equal_seconds else "time")
    # Its times are lower bounds, which say that it could win only if a seed did get there first.
    assert ranking.by_seed
    own, best = ranking.by_seed(entry), ranking.by_seed(winner)
    reached = any(own[seed] < best[seed] and _crosses(entry, winner, seed) for seed in own)
    effect = ranking.min_effect(winner.row)
    if gap and gap.margin is not None and reached and gap.mean - gap.margin < -effect:
        return _needing_seeds(f"{why}, but some seeds got there sooner", gap, effect, close=False)
    return Standing(why)


def _needing_seeds(why: str, gap: Gap, min_effect: float, close: bool) -> Standing:
    """Enough seeds to rule out that the cell now behind is ahead by `min_effect`."""
    needed = gap.seeds_for_margin(abs(gap.mean) + min_effect)
    why += f", needs about {needed} seeds" if needed else f", needs over {MOST_SEEDS} seeds"
    # Half as many again at least, or a near miss would ask for one more seed time after time.
    return Standing(why, close, "seeds", max(needed or MOST_SEEDS, math.ceil(1.5 * gap.seeds)))


def _crosses(entry: Entry, winner: Entry, seed: int | None) -> bool:
    """Whether a seed reached the target, or ended below the winner's same seed."""
    return entry.losses[seed] <= max(entry.row["target_loss"], winner.losses[seed])


def _could_cross_first(group: Group, winner: Entry, entry: Entry) -> bool:
    """Whether the order would turn, had the loss been evaluated more often."""
    if entry.cell is None or entry.cell.train.eval_every == 1:
        return False
    lead = math.exp(max(group.min_effect.log_speed, group.noise.level))
    return interpolated_seconds(entry) * lead < interpolated_seconds(winner)


def _short_of_budget(winner: Entry, entry: Entry) -> bool:
    """Under equal time, whether it had much less than the winner, and one missed the budget."""
    budget = winner.cell and winner.cell.train.seconds
    if not (budget and winner.row["step_seconds"] and entry.row["step_seconds"]):
        return False
    had, best = (seconds_at(each, each.row["steps"]) for each in (entry, winner))
    missed = max(best / budget - 1, 1 - had / budget) > BUDGET_TOLERANCE
    return missed and had < best * (1 - BUDGET_TOLERANCE)


def _had(entry: Entry) -> str:
    return as_seconds(seconds_at(entry, entry.row["steps"]))


def _apart_from_steps(entry: Entry) -> tuple[str, ...]:
    if entry.cell is None or "steps" not in entry.cell.varied:
        return (entry.id,)
    return tuple(label for axis, label in entry.cell.labels.items() if axis != "steps")
