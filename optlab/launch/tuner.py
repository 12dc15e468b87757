"""The rounds before a suite's own trials: calibrating its budget, and tuning its optimizers."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, zip_longest

from optlab.errors import InputError
from optlab.launch.launcher import Forecast, Launcher
from optlab.plan.budget import measurements, with_steps
from optlab.plan.cells import controls_of, trials_of
from optlab.plan.rules import judge
from optlab.plan.tuning import Study, studies_of, tuned_cells
from optlab.schema.result import Result, RunRecord
from optlab.schema.settings import Tune
from optlab.schema.trial import Cell, Trial


def forecast(
    cells: list[Cell], seeds: list[int], tune: Tune | None, launcher: Launcher
) -> Forecast:
    """A suite's trials, before calibration and tuning have settled which of them are stored."""
    runnable = [cell for cell in cells if judge(cell, launcher.host).status == "runnable"]
    own = sum(map(launcher.owns, [*trials_of(runnable, seeds), *controls_of(runnable, seeds)]))
    tuning = tune.trials * len(studies_of(cells, tune, seeds, launcher.host)) if tune else 0
    return Forecast(own + tuning, cells[0].train.seconds, rough=True)


def fit_to_budget(
    cells: list[Cell], launcher: Launcher, tuning: Iterable[Result] = ()
) -> list[Cell]:
    """The cells with the steps that a budget of epochs or seconds gives each."""
    trials = measurements(cells, launcher.host)
    if not trials:
        return cells
    distinct: dict[str, Trial] = {}
    # Round by round, so that a temporary slowdown falls on one timing of each cell.
    for trial in filter(None, chain(*zip_longest(*trials.values()))):
        distinct.setdefault(trial.id, trial)
    results = {each.trial.id: each for each in launcher.complete(list(distinct.values()))}
    for result in results.values():
        if result.stopped_from_outside:
            raise InputError(
                f"{result.trial.cell.label}: its steps are unknown, as their measurement was "
                f"stopped ({result.reason}). Run the suite again to go on."
            )
    by_cell = {cell: [results[trial.id] for trial in own] for cell, own in trials.items()}
    return with_steps(cells, by_cell, tuning)


def tune_run(run: RunRecord, tune: Tune, launcher: Launcher) -> tuple[RunRecord, list[Cell]]:
    """The run with its tuned cells, and those of them that are ready for the suite's seeds."""
    # Until tuning ends, a report lists the cells as not yet run. An earlier record of this suite
    # stays in place, since it points to the tuned cells' results.
    if not launcher.folder.run_path(run).exists():
        launcher.folder.write_run(run)
    studies = studies_of(run.cells, tune, run.seeds, launcher.host)
    later = forecast(run.cells, run.seeds, None, launcher)
    unfinished = _run_studies(studies, launcher, later)
    launcher.listener.expect(later)
    cells, tunings = tuned_cells(run.cells, [each for each in studies if each not in unfinished])
    waiting = {cell.id for study in unfinished for cell in study.cells}
    # A tuned option, such as a rank, may have changed a cell's speed, which is now better known.
    timed = fit_to_budget(cells, launcher, [each for study in studies for each in study.results])
    fitted = dict(zip((cell.id for cell in cells), timed, strict=True))
    tunings = [t.model_copy(update={"cells": [fitted[x].id for x in t.cells]}) for t in tunings]
    tuned = run.model_copy(update={"cells": list(fitted.values()), "tunings": tunings})
    return tuned, [cell for id_, cell in fitted.items() if id_ not in waiting]


def _run_studies(studies: list[Study], launcher: Launcher, later: Forecast) -> list[Study]:
    """Run the studies together, and return those that a stopped trial left unfinished."""
    unfinished: list[Study] = []
    rounds = [(study, study.next_trials()) for study in studies]
    while rounds := [(study, trials) for study, trials in rounds if trials]:
        left = sum(each.tune.trials - len(each.results) - len(trials) for each, trials in rounds)
        launcher.listener.expect(replace(later, trials=later.trials + max(left, 0)))
        completed = launcher.complete([trial for _, trials in rounds for trial in trials])
        # A trial that was killed from outside tells nothing about its options.
        results = {each.trial.id: each for each in completed if not each.stopped_from_outside}
        following = []
        for study, trials in rounds:
            if any(trial.id not in results for trial in trials):
                unfinished.append(study)
                launcher.listener.warn(
                    f"A tuning trial of {trials[0].cell.label} was stopped, so the cells that "
                    "share its tuning have not run. Run the suite again to go on."
                )
                continue
            study.record([results[trial.id] for trial in trials])
            following.append((study, study.next_trials()))
            if not following[-1][1] and (warning := _warning(study)):
                launcher.listener.warn(warning)
        rounds = following
    return unfinished


def _warning(study: Study) -> str | None:
    label = study.cells[0].label
    if study.chosen() is None:
        last = study.failure
        cause = "it takes no lr"
        if last and not study.candidates:
            cause = f"no tuning trial was ok ({last.status}: {last.reason})"
        return f"{label} runs untuned: {cause}."
    if edges := study.edges:
        return (
            f"Tuning {label} ended at the edge of its range for {' and '.join(edges)}, so a better "
            "value may lie beyond. Raise tune.trials."
        )
    return None
