"""`measure: inference`: forward passes, each timed until its output is ready."""

import math
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from optlab.catalog.axes import Stage, build_order
from optlab.catalog.traits import Trait
from optlab.errors import InvalidError
from optlab.schema.result import Memory
from optlab.worker.meters.clock import CallTime, time_call, timing_of
from optlab.worker.meters.devices import Device
from optlab.worker.meters.distance import relative_error
from optlab.worker.meters.flops import count_values
from optlab.worker.meters.storage import total_bytes, weights_of
from optlab.worker.process.outcome import is_out_of_memory
from optlab.worker.process.recorder import TrialContext
from optlab.worker.train.batches import MicroBatch
from optlab.worker.train.build import apply, start
from optlab.worker.train.dry_run import dry_run, first_batch, forward_pass, preserving_state
from optlab.worker.train.dtypes import cast_model
from optlab.worker.train.footprint import Footprint, count_parameters
from optlab.worker.train.placement import move_model
from optlab.worker.train.run import Run
from optlab.worker.train.tf32 import allow_tf32
from optlab.worker.train.utilization import flop_figures

_WATCHED_CALLS = 2
_PERCENTILES = (50, 90, 99)


def measure_inference(context: TrialContext) -> None:
    run = start(context)
    run.objective.function = run.workload.predict or run.workload.loss
    reference = _reference_output(run)
    apply(run, *build_order(last=Stage.FORWARD))
    dry_run(run)
    apply(run, *build_order(Stage.COMPILE, Stage.COMPILE))
    _time_calls(run)

    run.treatments["compile"].before_step(0)
    error = relative_error(forward_pass(run, first_batch(run)), reference)
    if math.isinf(error):
        raise FloatingPointError("the output has NaN, infinity or a shape that eager fp32 has not")
    run.recorder.figures["output_error"] = error
    for treatment in run.treatments.values():
        run.recorder.evidence += treatment.evidence()
    _add_notes(run)


def _reference_output(run: Run) -> Tensor:
    """The untouched model's output on the first batch, in eager IEEE fp32."""
    allow_tf32(False)

    def output_on(device: torch.device) -> object:
        run.device = device
        try:
            cast_model(run, torch.float32)
            move_model(run)
            with preserving_state(run), run.eagerly():
                return forward_pass(run, first_batch(run))
        finally:
            run.device = run.context.device

    try:
        output = output_on(run.device)
    except RuntimeError as error:
        if run.device.type == "cpu" or not is_out_of_memory(error):
            raise
        output = output_on(torch.device("cpu"))  # the cell's own precision may still fit
    if run.device.type != "cpu":  # The cell is built from the host, as in training.
        run.model.cpu()
    name = "predict" if run.workload.predict else "loss"
    if not isinstance(output, Tensor):
        raise InvalidError(f"Workload.{name} must return a tensor, not {type(output).__name__}")
    if not output.isfinite().any():
        raise InvalidError(f"Workload.{name} returns no finite value in eager fp32")
    return output.to("cpu", copy=True)


def _time_calls(run: Run) -> None:
    train, recorder = run.cell.train, run.recorder
    batches, footprint = run.feed.training(), Footprint(run)
    weights = weights_of(run.model)
    weight_bytes = total_bytes(weights)

    def resident_bytes() -> int:
        return weight_bytes + footprint.other_bytes(weights)

    def watching(wanted: bool) -> AbstractContextManager[None]:
        return footprint.meter.watching(resident_bytes) if wanted else nullcontext()

    untimed, timed, tokens, values = [], [], 0, 0
    for call in range(train.untimed_steps):
        with watching(call < _WATCHED_CALLS or footprint.may_differ(call, 1)):
            untimed.append(_call(run, next(batches)).seconds)
    run.treatments["compile"].timing_starts()
    every = math.ceil(train.steps / 20)
    for done in range(0, train.steps, every):
        with watching(footprint.may_differ(done, every)):
            for batch in islice(batches, min(every, train.steps - done)):
                timed.append(_call(run, batch))
                tokens, values = tokens + batch.tokens, values + count_values(batch.data)
                del batch  # or it would count beside the next one
        run.context.progress(len(timed), None)
    seconds = [call.seconds for call in timed]
    for percent in _PERCENTILES:
        recorder.figures[f"latency_p{percent}_seconds"] = float(np.percentile(seconds, percent))
    recorder.memory = Memory(
        parameters=count_parameters(run.model.parameters()),
        weight_bytes=weight_bytes,
        **footprint.metered(int(recorder.figures.get("engine_bytes") or 0)),
    )
    spare_bytes = (footprint.meter.peaks.peak_bytes or 0) - resident_bytes()
    figures = flop_figures(run, values / train.steps, spare_bytes)
    if Device(run.device).has_queue:
        figures["enqueue_seconds"] = fmean(call.enqueue_seconds for call in timed)
    timing = timing_of(seconds, untimed, train.batch_size, tokens / train.steps or None)
    recorder.timing = timing.model_copy(update=figures)


def _call(run: Run, batch: MicroBatch) -> CallTime:
    """The clock starts with the input on the device."""
    data = run.place(batch.data)
    run.treatments["compile"].before_step(0)
    return time_call(lambda: forward_pass(run, data), run.device)


def _add_notes(run: Run) -> None:
    train, notes = run.cell.train, run.recorder.notes
    if not run.workload.predict:
        notes.append("The workload has no predict, so its loss was timed and compared.")
    if train.steps < 100:
        notes.append(f"With {train.steps} timed calls, p99 says little more than the slowest one.")
    if train.clip or train.accumulation > 1:
        notes.append("train.clip and train.accumulation have no effect in inference.")
    if run.has(Trait.FP32_COPIES):
        notes.append("Inference keeps no fp32 copies, so this is a plain half-precision model.")
