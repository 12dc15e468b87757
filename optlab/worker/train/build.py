"""The one order in which a trial is put together."""

from contextlib import nullcontext
from dataclasses import asdict

import torch

from optlab.catalog import Technique
from optlab.catalog.axes import AXES, Stage, build_order
from optlab.errors import InvalidError
from optlab.nn.modes import keeping_modes, start_training
from optlab.schema.trial import Choice
from optlab.targets import load_target
from optlab.worker.process.outcome import seed_everything
from optlab.worker.process.recorder import TrialContext
from optlab.worker.train.checkpoint_weights import load_initial_weights, load_weights
from optlab.worker.train.dry_run import dry_run
from optlab.worker.train.evaluation import warn_of_long_evaluation
from optlab.worker.train.placement import counting_as_build, move_after_adapters
from optlab.worker.train.run import Run
from optlab.workloads.batches import ArrayDataset
from optlab.workloads.workload import Workload


def build(context: TrialContext) -> Run:
    """Seeded initialisation, cast, layers, adapters, checkpointing, compile, optimizer."""
    run = start(context)
    apply(run, *build_order(last=Stage.FORWARD))
    dry_run(run)
    apply(run, *build_order(first=Stage.COMPILE))
    with keeping_modes(run.model), counting_as_build(run):
        run.updater = run.make_updater(run)
    for treatment in run.treatments.values():
        treatment.ready()
    return run


def start(context: TrialContext) -> Run:
    """A run with its workload built from the trial's seed, and no technique applied yet."""
    if threads := context.trial.cell.train.threads:
        torch.set_num_threads(threads)
    run = Run(context, make_workload(context.trial.cell.workload, context.trial.seed))
    if run.cell.measure.name == "train" and context.trial.purpose not in ("calibrate", "count"):
        warn_of_long_evaluation(run)
    _report_data(run)
    if not run.trains:
        run.model.eval()
    elif run.model.training:
        start_training(run.model)
    else:
        run.recorder.notes.append(
            "The model came in eval mode and trained so, with no dropout or batch statistics. "
            "If that is not meant, call model.train() before returning it."
        )
    load_initial_weights(run)
    run.feed.first()
    context.inputs.note_open_files()
    return run


def _report_data(run: Run) -> None:
    """How many records were cut and how many tokens count, with a warning where it matters."""
    if not isinstance(data := run.workload.train, ArrayDataset):
        return
    warnings = [data.warning] if data.warning else []
    if summary := data.summary:
        run.recorder.details["data"] = {k: x for k, x in asdict(summary).items() if k != "name"}
        if summary.cut or summary.dropped:
            warnings.append(f"{summary}{' Raise context to keep them whole.' * bool(summary.cut)}")
        else:
            run.recorder.notes.append(str(summary))
    for warning in warnings:
        run.recorder.notes.append(warning)
        run.context.warn(warning)


def make_workload(choice: Choice, seed: int) -> Workload:
    make = load_target(choice.technique.target)
    seed_everything(seed)  # after the import, which may itself draw or seed
    workload = make(**choice.technique.fixed, **choice.options)
    if not isinstance(workload, Workload):
        raise InvalidError(
            f"{choice.technique.target} must return an optlab.Workload, "
            f"not {type(workload).__name__}"
        )
    return workload


def apply(run: Run, *axes: str) -> None:
    for axis in axes:
        choice = run.cell.choices[axis]
        run.treatments[axis] = load_target(choice.technique.target)(run, choice)
        checks = AXES[axis].stage in (Stage.FORWARD, Stage.COMPILE)  # They run passes of ours.
        with keeping_modes(run.model), nullcontext() if checks else counting_as_build(run):
            run.treatments[axis].apply()
            if axis == "adapter":
                move_after_adapters(run)
        if choice.technique.target != Technique.target:  # the base treatment does nothing
            run.context.applied.add(axis)
        if axis == "adapter" and run.initial_weights is not None:
            load_weights(run, run.initial_weights)
            run.initial_weights = None
