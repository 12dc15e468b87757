"""The one order in which a trial is put together."""

from contextlib import nullcontext
from dataclasses import asdict

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from optlab.catalog import Technique
from optlab.catalog.axes import AXES, Stage, build_order
from optlab.errors import InvalidError
from optlab.nn.modes import keeping_modes, start_training
from optlab.schema.trial import Choice
from optlab.targets import is_saved, load_saved, load_target
from optlab.worker.process.outcome import seed_everything
from optlab.worker.process.recorder import TrialContext
from optlab.worker.train.checkpoint_weights import load_initial_weights, load_weights
from optlab.worker.train.dry_run import dry_run
from optlab.worker.train.evaluation import warn_of_long_evaluation
from optlab.worker.train.placement import counting_as_build, move_after_adapters
from optlab.worker.train.run import Run
from optlab.workloads.batches import ArrayDataset
from optlab.workloads.loaders import Loaded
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
    choice, made = context.trial.cell.workload, []
    with register_module_parameter_registration_hook(lambda *_: made.append(True)):
        workload = make_workload(choice, context.trial.seed)
    if is_saved(choice.target or "") and not made:
        context.recorder.notes.append(
            "The model was built before the trials, so every seed starts from the same weights, "
            "and the intervals leave initialisation out. To include it, build it in a function."
        )
    run = Run(context, workload)
    if run.cell.measure.name == "train" and context.trial.purpose not in ("calibrate", "count"):
        warn_of_long_evaluation(run)
    _report_data(run)
    _report_batch_size(run)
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


def _report_batch_size(run: Run) -> None:
    data, size = run.workload.train, run.cell.train.batch_size
    if isinstance(data, Loaded) and (note := data.batch_size_note(size)):
        run.recorder.notes.append(note)
        if "batch_size" not in run.cell.varied and not run.context.trial.is_preliminary:
            run.context.warn(note)


def make_workload(choice: Choice, seed: int) -> Workload:
    saved = is_saved(choice.technique.target)
    make = (load_saved if saved else load_target)(choice.technique.target)
    seed_everything(seed)  # after the import, which may itself draw or seed
    if saved and isinstance(make, Workload):
        if any(param.is_cuda or param.is_mps for param in make.model.parameters()):
            make.model.cpu()
        return make
    workload = make(**choice.technique.fixed, **choice.options)
    if not isinstance(workload, Workload):
        raise InvalidError(
            f"{choice.name if saved else choice.technique.target} must return an optlab.Workload, "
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
