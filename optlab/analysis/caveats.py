"""Warnings and notes on how far a group's results can be trusted."""

from collections import defaultdict
from collections.abc import Iterator

from optlab.analysis import bottlenecks
from optlab.analysis.entry import Entry
from optlab.analysis.group import BUDGET_TOLERANCE, Group
from optlab.analysis.intervals import MOST_SEEDS, Gap
from optlab.analysis.naming import name_cells
from optlab.analysis.target import seconds_at
from optlab.analysis.units import as_seconds, counted, listing

_MOST_PARTS = 6
_SAME_DATA = 0.01
"""The share by which rounding to whole steps may change the data without a warning."""


def warnings_on(group: Group) -> Iterator[str]:
    if len(group.ok) > 1 and group.noise.level > group.min_effect.log_speed and not group.searched:
        yield (
            f"The machine was too noisy to rank close speeds: {group.noise.describe()}. "
            "Smaller gaps are not called."
        )
    if group.ok and not group.baseline.ok:
        yield (
            f"The baseline, {group.baseline.label}, is {group.baseline.status}, so nothing is "
            "compared with it. The suite's first values make the baseline."
        )
    if group.changed_inputs:
        older = listing(entry.label for entry in group.ok if entry.changed_inputs)
        yield (
            f"{listing(group.changed_inputs)} changed between these trials, so the earlier ones "
            f"are not compared or ranked{older and f': {older}'}. Run their suites again."
        )
    origins = [sample.provenance for entry in group.ok for sample in entry.samples]
    if len({origin.source for origin in origins if origin and origin.source}) > 1:
        yield "optlab's own source changed between these trials. Run their suites again."
    yield from bottlenecks.warnings_on(group.ok)
    yield from _unequal_data(group)
    if not group.searched:  # a search corrects each loss for the time that its trial took
        yield from _missed_budget(group)
    at_edge = [e.tuning.optimizer for e in group.ok if e.tuning and e.tuning.at_edge]
    if at_edge:
        yield (
            f"Tuning ended at the edge of its range for {listing(at_edge)}, so a better value "
            f"may lie beyond. Raise {'--time' if group.searched else 'tune.trials'}."
        )


def _unequal_data(group: Group) -> Iterator[str]:
    cells = {e: e.cell for e in group.ok if e.cell and e.losses and e.samples[0].samples_per_step}
    same_steps = len({cell.train.steps for cell in cells.values()}) == 1
    labels = defaultdict(list)
    for entry, cell in cells.items():
        per_step = entry.samples[0].samples_per_step or 0
        labels[per_step * (1 if same_steps else cell.train.steps)].append(entry.label)
    if not labels or max(labels) <= min(labels) * (1 + _SAME_DATA):
        return
    first = next(iter(cells.values()))
    if first.train.seconds:  # which lets the faster cell see more data, and the report says so
        return
    sizes = "; ".join(f"{size:,.0f} for {listing(labels[size])}" for size in sorted(labels))
    warning = (
        f"{'Samples per step' if same_steps else 'Samples trained on'} differ ({sizes}), so a gap "
        "in loss may come from the amount of data alone."
    )
    if len({cell.ranks for cell in cells.values()}) > 1:
        warning += " train.batch_size is for each rank."
    if first.train.budget == "steps" and "steps" not in first.varied:
        warning += " For equal data, set train.samples in place of train.steps."
    yield warning


def _missed_budget(group: Group) -> Iterator[str]:
    missed = []
    for entry in group.ok:
        if entry.cell and (budget := entry.cell.train.seconds) and entry.row["train_seconds"]:
            spent = seconds_at(entry, entry.cell.train.steps)
            if abs(spent / budget - 1) > BUDGET_TOLERANCE:
                missed.append(f"{entry.label} ({as_seconds(spent)} of {as_seconds(budget)})")
    if missed:
        yield (
            f"The time was not equal: {listing(missed)} missed the budget by more than "
            f"{BUDGET_TOLERANCE:.0%}, as the speed changed after calibration or the budget is "
            "only a few steps. Run the suite into a new folder on a quiet machine, or give it "
            "more time."
        )


def notes_on(group: Group) -> Iterator[str]:
    if group.equal_seconds and group.baseline.cell:
        counts = "counted" if group.baseline.cell.train.count_compile else "not counted"
        yield (
            f"Equal time: each cell trained for as many steps as fit in "
            f"{as_seconds(group.equal_seconds)}. Compile time is {counts} (train.count_compile)."
        )
    yield from _fairness(group)
    yield from _replaced_min_effect(group)
    if emulated := [entry for entry in group.ok if entry.emulated]:
        names = name_cells(emulated, group.ok)
        yield f"Emulated on this hardware, so not ranked by speed: {names}."
    if elsewhere := [entry for entry in group.ok if entry.hardware != group.hardware]:
        names = name_cells(elsewhere, group.ok)
        yield f"Not run on {group.hardware}, so not ranked by speed: {names}."
    if partial := [entry for entry in group.entries if entry.missing_seeds]:
        yield f"Some seeds have not run yet: {name_cells(partial, group.entries)}."
    cells = defaultdict(list)
    for entry in group.entries:
        for note in entry.notes:
            cells[note].append(entry)
    for note, noted in cells.items():
        everywhere = len(group.ok) > 1 and set(group.ok) <= set(noted)
        yield note if everywhere else f"{name_cells(noted, group.ok)}: {note}"


def _replaced_min_effect(group: Group) -> Iterator[str]:
    stored = group.baseline.run and group.baseline.run.replaced_min_effect
    called = [entry.row for entry in group.ok if entry.row["loss_gap_high"] is not None]
    changed = [
        f"{row['label']} ({call})"
        for row in called
        if stored
        and (call := Gap(row["loss_gap"], row["loss_gap_high"] - row["loss_gap"]).call(stored))
        != row["loss_call"]
    ]
    if changed:
        yield (
            f"The stored min_effect.loss of {stored} was an earlier default, and is read as "
            f"{group.min_effect.loss}. If your suite set it, these calls hold: {listing(changed)}."
        )


def _fairness(group: Group) -> Iterator[str]:
    cells = [entry for entry in group.ok if entry.cell]
    more_time = "Give the search more --time" if group.searched else None
    if len(cells) > 1 and all(len(entry.samples) == 1 for entry in cells):
        remedy = more_time or "Add seeds=[0,1,2]"
        yield f"One seed, so no gap can be told from chance. {remedy} for intervals."
    if not group.searched:
        yield from _seeds_needed(group)
    trained = [entry for entry in cells if entry.losses]
    untuned = [entry for entry in trained if entry.tuning is None]
    if len(trained) > 1 and len(untuned) == len(trained):
        yield (
            "Untuned: each cell ran at its given or default lr, and tuning can reverse the order "
            f"of losses. {more_time or 'Add tune.trials=6'} for a fair comparison."
        )
    elif untuned and len(trained) > 1:
        yield f"Untuned, unlike the others: {name_cells(untuned, trained)}."


def _seeds_needed(group: Group) -> Iterator[str]:
    for figure in ("loss", "speed"):
        cells = defaultdict(list)
        for entry in group.ok:
            if entry.row[f"{figure}_call"] == "unclear":
                cells[entry.row[f"{figure}_seeds_needed"]].append(entry)
        unsettled = cells.pop(None, None)
        parts = [f"about {n} for {name_cells(cells[n], group.ok)}" for n in sorted(cells)]
        if len(parts) > _MOST_PARTS:
            rest = counted(sum(len(cells[n]) for n in sorted(cells)[_MOST_PARTS:]), "other")
            parts[_MOST_PARTS:] = [f"up to {max(cells)} for {rest}"]
        if unsettled:
            timed = figure == "speed" or bool(group.equal_seconds)
            noisy = timed and group.noise.level > group.min_effect.log_speed
            names = name_cells(unsettled, group.ok)
            parts.append(f"over {MOST_SEEDS}{', or a quieter machine,' * noisy} for {names}")
        if parts:
            yield f"Seeds that would settle an unclear {figure}: {'; '.join(parts)}."


def not_run(entries: list[Entry]) -> Iterator[str]:
    if labels := [entry.label for entry in entries if not entry.samples]:
        yield f"Not run yet: {listing(labels)}. Run the suite again to finish it."
