"""The worker's job for `optlab estimate`: each cell's peak, and its largest batch."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import psutil
from pydantic import TypeAdapter

from optlab.catalog.host import Host
from optlab.schema.estimate import LARGEST_BATCH, Estimate
from optlab.schema.trial import Cell
from optlab.worker.estimate import allocator
from optlab.worker.estimate.calls import NeedsValuesError
from optlab.worker.estimate.cpu import measure_scratch
from optlab.worker.estimate.stand_ins import as_traced
from optlab.worker.estimate.timeline import Peak, Span, total
from optlab.worker.estimate.trace import Trace
from optlab.worker.process.child import Job
from optlab.worker.process.outcome import classify
from optlab.worker.train.footprint import count_parameters

CONTEXT_BYTES = 768 * 2**20
"""CUDA's context, kernels and library handles. NCCL takes about as much again."""
_ROLES = ("weight", "grad", "state", "activation", "temporary")
_REAL_SIZES = (2, 4)
_REAL_BYTES_PER_PARAMETER = 24


def estimates(job: Job) -> dict[str, Any]:
    host = TypeAdapter(Host).validate_python(job.payload["host"])
    for cell in map(Cell.model_validate, job.payload["cells"]):
        # One at a time, so that a cell which ends this process loses no other's estimate.
        found = estimate(cell, host, job.payload["largest_batch"])
        job.progress({"estimate": found.model_dump()})
    return {}


def estimate(cell: Cell, host: Host, largest_batch: bool = True) -> Estimate:
    """For that host's device and memory, whatever this machine is."""
    for choice in (cell.workload, *cell.choices.values()):
        sys.path[:0] = [folder for folder in choice.search_path if folder not in sys.path]
    trace = Trace(as_traced(cell), host)
    try:
        try:
            return _estimate(trace, largest_batch)
        except NeedsValuesError as error:
            needs = f"It cannot be traced without values: {error}"
        weights = trace.fake.parameters * _REAL_BYTES_PER_PARAMETER
        if weights > psutil.virtual_memory().available / 2 or cell.ranks > 1:
            remedy = "Measure it with `optlab run` and a few steps."
            return Estimate(memory_reason=f"{needs}, and it is too large to try here. {remedy}")
        found = _estimate(Trace(trace.cell, host, real=True), largest_batch)
        how = "{}. It ran for real on batches of {} and {}, and is extrapolated from them."
        notes = [how.format(needs, *_REAL_SIZES), *found.notes]
        return found.model_copy(update={"basis": "extrapolated", "notes": notes})
    except (Exception, SystemExit) as error:
        return Estimate(memory_reason=f"Its trace failed: {classify(error)[1]}")


@dataclass(frozen=True)
class _Sized:
    """The part of an estimate that depends on the batch size."""

    peaks: dict[str, Peak]
    """By phase."""
    activation_bytes: int
    slack_bytes: int

    @property
    def highest(self) -> Peak:
        return max(self.peaks.values(), key=lambda peak: peak.size)

    def size(self, *phases: str) -> int:
        return max(self.peaks[phase].size for phase in phases)


def _estimate(trace: Trace, largest_batch: bool) -> Estimate:
    host, batch_size, real = trace.host, trace.cell.train.batch_size, trace.real
    unit = allocator.UNIT if host.device == "cuda" else 1
    with ExitStack() as stack:
        least = _build(trace, stack)
        first = trace.step(_REAL_SIZES[0] if real else batch_size)
        if host.device == "cpu":
            measure_scratch(first)
        fixed = {"build": trace.building.peak(unit), "first update": first.peak(unit, "update")}
        paged = trace.paged_blocks()
        # A tensor's two moments must be on the device for its update.
        pageable = max(0, total(paged) - 2 * max((block.size for block in paged), default=0))
        overhead = CONTEXT_BYTES * min(2, trace.cell.ranks) * (host.device == "cuda") - pageable

        def traced(size: int) -> _Sized:
            return _sized(trace, size, fixed, unit)

        at = _extrapolated(*map(traced, _REAL_SIZES)) if real else traced
        own = at(batch_size)
        if not real:  # the first step's own work may fall in its passes, as with in-backward
            for phase in ("forward", "backward"):
                both = own.peaks[phase], first.peak(unit, phase)
                own.peaks[phase] = max(both, key=lambda peak: peak.size)
        run, grad_bytes = trace.run, trace.grad_bytes

        def needed(sized: _Sized) -> int:
            return sized.highest.size + sized.slack_bytes + overhead

        limit = host.memory_bytes
        largest = None
        if limit and largest_batch:
            largest = _largest_batch(at, needed, limit, batch_size, own, least)
        return Estimate(
            parameters=count_parameters(run.model.parameters()),
            trainable_parameters=count_parameters(run.updater.params) if run.trains else None,
            weight_bytes=total(trace.blocks(trace.weights())),
            grad_bytes=grad_bytes if run.trains else None,
            state_bytes=total(trace.state_blocks()) if run.trains else None,
            activation_bytes=own.activation_bytes if run.trains else None,
            peak_bytes=own.size("forward", "backward", "update", "first update"),
            build_peak_bytes=own.size("build"),
            eval_peak_bytes=own.size("evaluation") if run.trains else None,
            peak_phase=own.highest.phase,
            **{f"peak_{role}_bytes": own.highest.roles[role] for role in _ROLES},
            paged_bytes=pageable,
            needed_bytes=needed(own),
            fits=needed(own) <= limit if limit else None,
            max_batch_size=largest,
            basis="traced",
            notes=list(_notes(trace)),
        )


def _build(trace: Trace, stack: ExitStack) -> int:
    """Build on the smallest batch that the model takes, which is returned."""
    try:
        stack.enter_context(trace.built(1))
    except (ValueError, RuntimeError):
        if trace.cell.train.batch_size == 1:
            raise
        stack.enter_context(trace.built(2))  # as BatchNorm needs
        return 2
    return 1


def _sized(trace: Trace, batch_size: int, fixed: dict[str, Peak], unit: int) -> _Sized:
    step, evaluation = trace.step(batch_size), trace.evaluation(batch_size)
    if trace.host.device == "cpu":
        measure_scratch(step)
        measure_scratch(evaluation)
    peaks = {phase: step.peak(unit, phase) for phase in ("forward", "backward", "update")}
    peaks |= {"evaluation": evaluation.peak(unit), **fixed}
    highest = max(peak.size for peak in peaks.values())
    reserved = _reserved(step, evaluation, peaks) if trace.host.device == "cuda" else 0
    return _Sized(peaks, trace.activation_bytes, max(0, reserved - highest))


def _reserved(step: Span, evaluation: Span, peaks: dict[str, Peak]) -> int:
    """The allocator's history decides its slack. Another may strand one more largest block."""
    largest = max((block.size for block, _, _ in step.events), default=0)
    passes = max(peaks["forward"].size, peaks["backward"].size)
    return max(allocator.reserved_bytes(step, evaluation), passes + largest)


def _extrapolated(small: _Sized, large: _Sized) -> Callable[[int], _Sized]:
    def at(batch_size: int) -> _Sized:
        def line(low: int, high: int) -> int:
            share = (batch_size - _REAL_SIZES[0]) / (_REAL_SIZES[1] - _REAL_SIZES[0])
            return max(0, round(low + max(0, high - low) * share))

        peaks = {}
        for name, peak in large.peaks.items():
            roles = Counter({x: line(small.peaks[name].roles[x], peak.roles[x]) for x in _ROLES})
            peaks[name] = Peak(roles.total(), peak.phase, roles)
        activations = line(small.activation_bytes, large.activation_bytes)
        return _Sized(peaks, activations, line(small.slack_bytes, large.slack_bytes))

    return at


def _largest_batch(
    at: Callable[[int], _Sized],
    needed: Callable[[_Sized], int],
    limit: int,
    size: int,
    sized: _Sized,
    least: int,
) -> int:
    """A batch that fits where the next does not. The passes grow almost in a line, so few do."""
    fits, too_large = least - 1, LARGEST_BATCH + 1
    before = (0, 0)
    for attempt in range(sys.maxsize):
        if needed(sized) <= limit:
            fits = size
        else:
            too_large = size
        if too_large <= fits + 1:
            break
        passes = (
            needed(sized) - sized.highest.size + sized.size("forward", "backward", "evaluation")
        )
        slope = (
            (passes - before[1]) / (size - before[0]) if attempt else sized.activation_bytes / size
        )
        guess = size + (limit - passes) / slope if slope > 0 else 8 * size
        if attempt >= 5:
            guess = math.sqrt(max(fits, 1) * too_large)
        if sized.size("build", "first update") > limit:
            guess = least
        before, size = (size, passes), max(fits + 1, min(too_large - 1, int(guess)))
        sized = at(size)
    return fits if fits >= least else 0


def _notes(trace: Trace) -> Iterator[str]:
    if trace.batches.note:
        yield trace.batches.note
    if trace.fake.guessed:
        yield "Its forward pass reads a number from a tensor, which is taken to decide no shape."
