"""Which cell to use: the winner within a memory budget, and whether that answer is decided."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from optlab.analysis import objectives
from optlab.analysis.entry import Entry, Row
from optlab.analysis.fitting import needed_bytes, over_budget
from optlab.analysis.group import Group
from optlab.analysis.naming import name_cells
from optlab.analysis.next_run import next_command
from optlab.analysis.objectives import OBJECTIVES, Metric, Ranking, read_metric
from optlab.analysis.rows import TARGET_KEYS, figure_key, on_seeds, shared_seeds
from optlab.analysis.searched import adopt
from optlab.analysis.standings import Standing, never_reached, standings, standings_by_time
from optlab.analysis.target import Target, default_target
from optlab.analysis.units import as_bytes, as_loss, counted, listing
from optlab.schema.search import SearchRecord


@dataclass(kw_only=True)
class Recommendation:
    group: Group
    objective: str
    """One of OBJECTIVES, or the name of a metric."""
    memory_bytes: int | None
    metric: Metric | None = None
    target: Target | None = None
    winner: Entry | None = None
    as_ranked: Entry | None = None
    """The winner with only the seeds that it was ranked on. None for a search's answer."""
    standings: dict[Entry, Standing] = field(default_factory=dict)
    """Every other cell, the runners-up first."""
    decided: bool = False
    next: str | None = None
    """The command that would decide, or that goes on with what a search had no time for."""
    search: SearchRecord | None = None
    """The search whose answer this is."""
    stop_step: int | None = None
    """Where to stop a winner that is past its best by the end."""
    verdict: str = ""
    notes: list[str] = field(default_factory=list)
    _rows: dict[Entry, Row] = field(default_factory=dict)

    @property
    def target_loss(self) -> float | None:
        return self.target.loss if self.target else None

    @property
    def next_heading(self) -> str:
        return "To go on with what there was no time for" if self.decided else "To decide"

    @property
    def ties(self) -> list[Entry]:
        """The cells that cannot be told from the winner."""
        return [entry for entry, standing in self.standings.items() if standing.close]

    @property
    def open(self) -> dict[Entry, str]:
        """The cells that could still win, each with why."""
        return {entry: s.why for entry, s in self.standings.items() if s.remedy}

    @property
    def lost(self) -> dict[Entry, str]:
        return {entry: s.why for entry, s in self.standings.items() if not (s.close or s.remedy)}

    @property
    def contenders(self) -> list[Entry]:
        """The winner, and the cells with results that have not lost to it."""
        rest = (e for e, s in self.standings.items() if (s.close or s.remedy) and e.ok)
        return [*filter(None, [self.winner]), *rest]

    def row(self, entry: Entry) -> Row:
        """A cell's row, for this recommendation's target."""
        if self.target is None or not entry.samples:
            return entry.row
        return entry.row | (self._rows.get(entry) or self.group.reach(entry, self.target))


def recommend(
    group: Group,
    objective: str = "time",
    memory_bytes: int | None = None,
    target_loss: float | None = None,
) -> Recommendation:
    """Rank a group's cells on the seeds that they share.

    Unless a target is given, the objective `time` means `loss` under equal time, and
    `throughput` where there is no loss, as in inference.
    """
    search = group.baseline.run.search if group.baseline.run else None
    if search and _is_its_question(search, group, objective, memory_bytes) and target_loss is None:
        objective = "time" if search.equal_time else "loss"
        advice = adopt(Recommendation(group=group, objective=objective, memory_bytes=None), search)
        if advice.winner:
            _check_past_best(advice, advice.winner)
        return advice
    if objective == "time" and target_loss is None:
        if not any(entry.losses for entry in group.ok):
            objective = "throughput"
        elif group.equal_seconds:
            objective = "loss"
    advice = Recommendation(group=group, objective=objective, memory_bytes=memory_bytes)
    if objective not in OBJECTIVES:
        advice.metric = read_metric(objective, group)
        advice.objective = advice.metric.name
    out: dict[Entry, Standing] = {}

    def keep(cells: list[Entry], fault: Callable[[Entry], str | None]) -> list[Entry]:
        out.update({entry: Standing(why) for entry in cells if (why := fault(entry))})
        return [entry for entry in cells if entry not in out]

    ok = keep([entry for entry in group.entries if not entry.interrupted], _failure)
    fitting = keep(ok, lambda entry: over_budget(entry.row, memory_bytes))
    waiting = {e: Standing(_why_waiting(e), remedy="seeds") for e in _waiting(group, fitting)}
    cells = [entry for entry in fitting if entry.comparable]
    timed = [entry for entry in cells if not group.why_untimed(entry)]
    if target_loss is not None:
        advice.target = Target(target_loss)
    elif objective == "time" and not advice.metric:
        advice.target = default_target(group.baseline, timed or cells)
    reaching = (e for e in timed if advice.row(e)["steps_to_target"] is not None)
    by_steps = _by_time(advice) and not any(reaching)
    by_steps = by_steps and any(advice.row(e)["steps_to_target"] is not None for e in cells)
    if by_steps:
        advice.notes.append("No cell that reaches the target has a ranked speed, so steps decide.")
    else:
        cells = keep(cells, lambda entry: _unmeasured(advice, entry))

    best = _rank_on_shared_seeds(advice, cells, by_steps) if cells else None
    advice.as_ranked = best
    advice.standings |= waiting
    order = sorted(out, key=lambda e: (not e.ok, e.row["val_loss"] is None, e.row["val_loss"]))
    advice.standings |= {entry: out[entry] for entry in order}
    advice.decided = best is not None and not advice.open
    if advice.open:
        advice.next = next_command(group, advice.winner, advice.standings)
    if best is None:
        advice.verdict = _no_winner(advice, ok, fitting)
        return advice
    opening = f"within {as_bytes(memory_bytes)}, " if memory_bytes else ""
    opening = f"Not decided. So far, {opening}" if advice.open else opening.replace("w", "W", 1)
    advice.verdict = f"{opening}{best.label} {_ranking(advice, by_steps).won(best.row)}."
    if _by_time(advice) and best.row["steps_to_target"] == 0:
        advice.decided = False
        advice.verdict += (
            " The untrained model already meets that target, so this ranks nothing: train for "
            "longer, or set a lower --target-loss."
        )
        return advice
    _check_past_best(advice, best)
    advice.notes += _understated(advice, best)
    return advice


def _is_its_question(
    search: SearchRecord, group: Group, objective: str, memory_bytes: int | None
) -> bool:
    """Whether the search's stored answer answers this too."""
    alone = all(entry.run is group.baseline.run for entry in group.entries)
    return alone and objective in ("time", "loss") and memory_bytes in (None, search.memory_bytes)


def _by_time(advice: Recommendation) -> bool:
    return advice.objective == "time" and advice.metric is None


def _ranking(advice: Recommendation, by_steps: bool) -> Ranking:
    if advice.metric:
        return objectives.by_metric(advice.group, advice.metric)
    if advice.objective == "memory":
        return objectives.by_memory()
    if advice.objective == "loss":
        return objectives.by_loss(advice.group)
    if advice.objective == "throughput":
        return objectives.by_throughput(advice.group)
    assert advice.target
    return objectives.by_steps() if by_steps else objectives.by_time(advice.group, advice.target)


def _rank_on_shared_seeds(
    advice: Recommendation, cells: list[Entry], by_steps: bool
) -> Entry | None:
    """Fill in the winner and the standings, and return the winner on the seeds that chose it.

    Cells that are short of seeds are judged first. If none of them wins, the others are ranked
    again without them, on more seeds.
    """
    limit = set(advice.target.by_seed) if advice.target and advice.target.by_seed else None
    seeds = shared_seeds(cells, limit)
    for entry in cells:
        if not seeds <= entry.seeds:
            why = "shares no seed with the cells that were ranked"
            advice.standings[entry] = Standing(why, remedy="seeds")
    cells = [entry for entry in cells if seeds <= entry.seeds]
    while True:
        best = _rank(advice, cells, seeds, by_steps)
        fuller = [entry for entry in cells if len(entry.seeds) > len(seeds)]
        more = shared_seeds(fuller, limit)
        if len(fuller) < 2 or not more > seeds or (best and advice.winner not in fuller):
            break
        cells, seeds = [entry for entry in fuller if more <= entry.seeds], more
    if fuller and len(cells) > 1:
        advice.notes.append(
            f"Ranked on the {counted(len(seeds), 'seed')} that the cells share, so the other "
            f"seeds of {listing(entry.label for entry in fuller)} are left out."
        )
    return best


def _rank(
    advice: Recommendation, cells: list[Entry], seeds: set[int | None], by_steps: bool
) -> Entry | None:
    group, target, ranking = advice.group, advice.target, _ranking(advice, by_steps)
    whole: dict[Entry, Entry] = {}
    for entry in cells:
        view = on_seeds(entry, seeds)
        if target and (view is not entry or target != group.target):
            view = replace(view, row=view.row | group.reach(view, target))
        advice._rows[entry] = {key: view.row[key] for key in TARGET_KEYS}
        whole[view] = entry
    missed = [view for view in whole if target and view.row["steps_to_target"] is None]
    missed.sort(key=lambda view: (view.row["val_loss"] is None, view.row["val_loss"]))
    found = {view: Standing(never_reached(view)) for view in missed}
    ranked = sorted(
        (view for view in whole if view not in found),
        key=lambda view: (ranking.score(view.row), view.row["val_loss"] or 0.0),
    )
    best = ranked.pop(0) if ranked else None
    if best and _by_time(advice) and not by_steps:
        found = standings_by_time(group, ranking, best, ranked, missed)
    elif best:
        found = standings(group, ranking, best, ranked) | found
    advice.winner = whole[best] if best else None
    judged = set(cells)
    earlier = {entry: s for entry, s in advice.standings.items() if entry not in judged}
    advice.standings = {whole[view]: standing for view, standing in found.items()} | earlier
    return best


def _check_past_best(advice: Recommendation, winner: Entry) -> None:
    if found := objectives.past_best(winner, advice.metric, advice.group.min_effect):
        step, sentence = found
        advice.stop_step = step or None
        advice.verdict += f" {sentence}"


def _understated(advice: Recommendation, winner: Entry) -> Iterator[str]:
    """Notes on cells that lost, and would do better with a shorter run."""
    lost = {entry: advice.row(entry) for entry in advice.lost if entry in advice._rows}
    if _by_time(advice) and not advice.group.equal_seconds:
        early = [
            entry
            for entry, row in lost.items()
            if (row["steps_to_target"] or math.inf) < row["steps"] and row["schedule"] != "constant"
        ]
        if early:
            yield (
                "Crossing the target before the lr has decayed understates a cell: "
                f"{name_cells(early, advice.group.ok)}. train.seconds compares whole schedules."
            )
    elif advice.objective == "loss" and not advice.metric:
        least = winner.row["best_val_loss"]
        least -= advice.group.min_effect.for_loss(least)
        alike = [entry for entry in lost if entry.seeds == winner.seeds]
        if lower := [entry.label for entry in alike if entry.row["best_val_loss"] < least]:
            yield (
                "Final losses are ranked. At their best_step, these are lower than the winner "
                f"ever is: {listing(lower)}."
            )


def _waiting(group: Group, fitting: list[Entry]) -> list[Entry]:
    stopped = (entry for entry in group.entries if entry.interrupted)
    return [*group.not_run, *stopped, *(entry for entry in fitting if not entry.comparable)]


def _why_waiting(entry: Entry) -> str:
    if entry.interrupted:
        return f"has not finished ({entry.reason})"
    if entry.samples:
        return f"ran before {listing(entry.changed_inputs)} changed, so it is not ranked"
    return "has not run yet"


def _failure(entry: Entry) -> str | None:
    return None if entry.ok else ": ".join(filter(None, [entry.status, entry.reason]))


def _unmeasured(advice: Recommendation, entry: Entry) -> str | None:
    group, metric = advice.group, advice.metric
    if metric:
        if any(sample.extras.get(metric.name) is None for sample in entry.samples):
            return f"has no {figure_key(metric.name)}"
    elif advice.objective == "memory":
        return None if entry.row["peak_bytes"] else "its peak memory was not measured"
    elif advice.objective != "throughput" and len(entry.losses) < len(entry.samples):
        return "has no validation loss"
    elif advice.objective != "loss":
        return group.why_untimed(entry)
    if group.equal_seconds and entry.hardware != group.hardware:
        return f"it ran on {entry.hardware}, so its time was not equal"
    return None


def _no_winner(advice: Recommendation, ok: list[Entry], fitting: list[Entry]) -> str:
    if not ok:
        return "No cell is ok."
    if not fitting and advice.memory_bytes:
        sizes = {entry: size for entry in ok if (size := needed_bytes(entry.row)) is not None}
        least = min(sizes, key=sizes.__getitem__, default=None)
        needs = least and f" The least is {as_bytes(sizes[least])}, for {least.label}."
        return f"Nothing fits in {as_bytes(advice.memory_bytes)}.{needs or ''}"
    cell = "No cell that fits" if advice.memory_bytes else "No cell"
    if advice.target and all(advice.row(entry)["steps_to_target"] is None for entry in fitting):
        return f"{cell} reaches a loss of {as_loss(advice.target.loss)}."
    return f"{cell} can be ranked by {advice.objective}."
