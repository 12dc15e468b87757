"""The worker's job for `optlab estimate`: each cell's peak, and its largest batch."""

import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psutil
from pydantic import TypeAdapter

from optlab.catalog.host import Host
from optlab.schema.estimate import Estimate
from optlab.schema.trial import Cell
from optlab.worker.estimate.calls import NeedsValuesError
from optlab.worker.estimate.fake import MOST_REAL_BYTES
from optlab.worker.estimate.imports import import_libraries
from optlab.worker.estimate.sizing import REAL_SIZES, ROLES, Sizing
from optlab.worker.estimate.stand_ins import as_traced
from optlab.worker.estimate.timeline import total
from optlab.worker.estimate.trace import Trace
from optlab.worker.process.child import Job
from optlab.worker.process.outcome import classify
from optlab.worker.process.recorder import TrialContext
from optlab.worker.train.footprint import count_parameters

_REAL_BYTES_PER_PARAMETER = 24


def estimates(job: Job) -> dict[str, Any]:
    """The job's processes share the cells. Each says what it starts, in case that ends it."""
    host = TypeAdapter(Host).validate_python(job.payload["host"])
    gc.disable()  # imports and traces make many objects, and searching them all again is slow
    share = list(job.payload["cells"].items())[job.rank :: job.ranks]
    cells = {key: Cell.model_validate(cell) for key, cell in share}
    import_libraries(list(cells.values()))
    for key, cell in cells.items():
        job.progress({"rank": job.rank, "key": key})
        found = estimate(cell, host, job.payload["largest_batch"])
        job.progress({"rank": job.rank, "key": key, "estimate": found.model_dump()})
        gc.collect(1)
    return {}


def record_estimate(context: TrialContext) -> None:
    """For a search: the estimate as the figures of a stored trial."""
    host = replace(context.host, memory_bytes=context.trial.memory_bytes)
    found = estimate(context.trial.cell, host)
    context.recorder.figures |= found.model_dump(include={"needed_bytes", "max_batch_size"})
    context.recorder.notes += filter(None, [found.memory_reason])


def estimate(cell: Cell, host: Host, largest_batch: bool = True) -> Estimate:
    """For that host's device and memory, whatever this machine is."""
    for choice in (cell.workload, *cell.choices.values()):
        sys.path[:0] = [folder for folder in choice.search_path if folder not in sys.path]
    trace = Trace(as_traced(cell), host)
    try:
        try:
            found = _estimate(trace, largest_batch)
            return found.model_copy(update={"notes": [*found.notes, *_assumptions(cell, host)]})
        except NeedsValuesError as error:
            needs = f"It cannot be traced without values: {error}"
        room = min(MOST_REAL_BYTES, psutil.virtual_memory().available / 2)
        if trace.fake.parameters * _REAL_BYTES_PER_PARAMETER < room and cell.ranks == 1:
            with suppress(MemoryError):
                found = _estimate(Trace(trace.cell, host, real=True), largest_batch)
                how = "{}. It is extrapolated from batches of {} and {}, which ran on this CPU."
                notes = [how.format(needs, *REAL_SIZES), *found.notes]
                return found.model_copy(update={"basis": "extrapolated", "notes": notes})
        remedy = "Measure it with `optlab run` and a few steps."
        return Estimate(memory_reason=f"{needs}, and it is too large to try here. {remedy}")
    except (Exception, SystemExit) as error:
        return Estimate(memory_reason=f"Its trace failed: {classify(error)[1]}")


def _estimate(trace: Trace, largest_batch: bool) -> Estimate:
    with trace.built():
        sizing, run, limit = Sizing(trace), trace.run, trace.host.memory_bytes
        own = sizing.own
        figures: dict[str, Any] = {f"peak_{x}_bytes": own.highest.roles[x] for x in ROLES}
        if run.trains:
            figures |= {
                "trainable_parameters": count_parameters(run.updater.params),
                "grad_bytes": trace.grad_bytes,
                "state_bytes": total(trace.state_blocks()),
                "activation_bytes": own.activation_bytes,
                "eval_peak_bytes": own.size("evaluation"),
            }
        return Estimate(
            **figures,
            parameters=count_parameters(run.model.parameters()),
            weight_bytes=total(trace.blocks(trace.weights())),
            peak_bytes=own.size("forward", "backward", "update", "first"),
            build_peak_bytes=own.size("build"),
            peak_phase=own.highest.phase,  # type: ignore[arg-type]
            paged_bytes=sizing.paged_bytes,
            needed_bytes=own.needed_bytes,
            basis="traced",
            notes=list(_notes(trace, sizing)),
            fits=own.needed_bytes <= limit if limit else None,
            max_batch_size=sizing.largest_batch(limit) if limit and largest_batch else None,
        )


def _notes(trace: Trace, sizing: Sizing) -> Iterator[str]:
    if trace.batches.note:
        yield trace.batches.note
    if trace.fake.guessed:
        yield "Its forward pass reads a number from a tensor, which is taken to decide no shape."
    if sizing.paged_bytes:
        yield "What it needs leaves out paged state, which moves to the host and slows each step."


def _assumptions(cell: Cell, host: Host) -> Iterator[str]:
    if cell.ranks > 1 and host.device == "cpu":
        yield "A run on CPUs can read a sixth more, as gloo's threads free some buffers unseen."
    if cell.choices["layers"].options.get("threshold"):
        yield "The columns of outliers, which int8 multiplies apart, are left out."
