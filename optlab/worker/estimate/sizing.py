"""A traced cell's memory as a function of its batch size, and the largest batch that fits."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import count

from optlab.schema.estimate import LARGEST_BATCH
from optlab.worker.estimate import allocator
from optlab.worker.estimate.cpu import measure_scratch
from optlab.worker.estimate.timeline import Peak, Span, interpolated, total
from optlab.worker.estimate.trace import Trace
from optlab.worker.meters.devices import CONTEXT_BYTES

ROLES = ("weight", "grad", "state", "activation", "temporary")
REAL_SIZES = (2, 4)
_PASSES = ("forward", "backward")
_LINEAR_GUESSES = 5
_OVERSHOOT = 1.2


@dataclass(frozen=True)
class Sized:
    """The memory of one batch size."""

    peaks: dict[str, Peak]
    activation_bytes: int
    extra_bytes: int
    """What the device needs beyond the highest peak. Paged state lowers it."""

    @property
    def highest(self) -> Peak:
        return max(self.peaks.values(), key=lambda peak: peak.size)

    @property
    def needed_bytes(self) -> int:
        return self.highest.size + self.extra_bytes

    def size(self, *names: str) -> int:
        return max(self.peaks[name].size for name in names if name in self.peaks)


class Sizing:
    """Takes the first step of a built trace, in which the optimizer creates its state."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._cuda = trace, trace.host.device == "cuda"
        self.batch_size, self._evaluates = trace.cell.train.batch_size, True
        self._steps: dict[int, tuple[Span, int]] = {}
        """By batch size, each traced step and the bytes of its activations."""
        self._interpolates = trace.host.device != "cpu"  # whose kernels' buffers are measured
        first = self._peaks(trace.step(REAL_SIZES[0] if trace.real else self.batch_size))
        self._fixed = {"build": self._peaks(trace.building)["build"], "first": first["update"]}
        paged = trace.paged_blocks()
        # A tensor's two moments must be on the device for its update.
        self.paged_bytes = max(0, total(paged) - 2 * max((x.size for x in paged), default=0))
        self._measured = [self._traced(size) for size in REAL_SIZES] if trace.real else None
        self.own = own = self.at(self.batch_size)
        for phase in () if trace.real else _PASSES:  # in-backward takes its first update in them
            own.peaks[phase] = max(own.peaks[phase], first[phase], key=lambda peak: peak.size)
        # Both grow in proportion to the batch, so an evaluation that is far behind stays behind.
        behind = own.size(*_PASSES) - own.size("evaluation") > own.activation_bytes / 4
        self._evaluates = not behind or bool(trace.cell.train.eval_batch_size)

    def at(self, batch_size: int) -> Sized:
        if self._measured:
            return _extrapolated(self._measured[0], self._measured[1], batch_size)
        return self._traced(batch_size)

    def largest_batch(self, limit: int) -> int:
        """One that fits where the next does not. Passes grow almost in a line, so few are tried."""
        fits, too_large, size, sized = 0, LARGEST_BATCH + 1, self.batch_size, self.own
        before: tuple[int, int] | None = None
        for attempt in count():
            fits, too_large = (size, too_large) if sized.needed_bytes <= limit else (fits, size)
            floor = sized.size("build", "first") - self.paged_bytes
            if too_large == fits + 1 or floor > limit:
                break
            passes = sized.size(*_PASSES, "evaluation") + sized.extra_bytes
            if before:
                slope = (passes - before[1]) / (size - before[0])
            else:
                growing = max(sized.peaks["forward"].roles[x] for x in ("activation", "temporary"))
                slope = 2 * max(sized.activation_bytes, growing) / size
            guess = size + (limit - passes) / slope if slope > 0 else 8 * size
            if attempt >= _LINEAR_GUESSES:
                guess = math.sqrt(max(fits, 1) * too_large)
            elif not before and self._interpolates:  # so that the answer lies between two traces
                guess = guess * _OVERSHOOT + 1 if fits else guess / _OVERSHOOT
            before, size = (size, passes), max(fits + 1, min(too_large - 1, int(guess)))
            try:
                sized = self.at(size)
            except ValueError:
                if size > 1:
                    raise
                break  # BatchNorm refuses a single sample
        return fits

    def _traced(self, batch_size: int) -> Sized:
        trace = self._trace
        step, activation_bytes = self._step(batch_size)
        found = self._peaks(step)
        peaks = {phase: found[phase] for phase in (*_PASSES, "update")}
        if self._evaluates:
            peaks["evaluation"] = self._peaks(trace.evaluation(batch_size))["evaluation"]
        sized = Sized(peaks | self._fixed, activation_bytes, 0)
        if not self._cuda:
            return sized
        # The allocator's history decides its slack, and another history may strand one more block.
        largest = max(block.size for block, _, phase in step.events if phase in _PASSES)
        stranded = sized.size(*_PASSES, "evaluation") + largest
        slack = max(0, max(allocator.reserved_bytes(step), stranded) - sized.highest.size)
        extra = slack + CONTEXT_BYTES * min(2, trace.cell.ranks) - self.paged_bytes
        return Sized(sized.peaks, sized.activation_bytes, extra)

    def _step(self, size: int) -> tuple[Span, int]:
        """Tracing is the slow part, so a step is worked out from its neighbours where it can be."""
        below = max((each for each in self._steps if each < size), default=None)
        above = min((each for each in self._steps if each > size), default=None)
        if below and above and self._interpolates:
            (small, low), (large, high) = self._steps[below], self._steps[above]
            if step := interpolated({below: small, above: large}, size):
                return step, low + (high - low) * (size - below) // (above - below)
        self._steps[size] = self._trace.step(size), self._trace.activation_bytes
        return self._steps[size]

    def _peaks(self, span: Span) -> dict[str, Peak]:
        if self._trace.host.device == "cpu" and span is not self._trace.building:
            measure_scratch(span)
        return span.peaks(allocator.UNIT if self._cuda else 1)


def _extrapolated(small: Sized, large: Sized, batch_size: int) -> Sized:
    def line(low: int, high: int) -> int:
        share = (batch_size - REAL_SIZES[0]) / (REAL_SIZES[1] - REAL_SIZES[0])
        return round(low + max(0, high - low) * share)

    peaks = {}
    for name, peak in large.peaks.items():
        size = line(small.peaks[name].size, peak.size)
        # The peak may fall at another moment in each, so only the sum lies on a line.
        roles = Counter({role: peak.roles[role] for role in ROLES[:3]})
        roles["activation"] = line(small.peaks[name].roles["activation"], peak.roles["activation"])
        roles["temporary"] = size - roles.total()
        peaks[name] = Peak(peak.phase, roles)
    activations = line(small.activation_bytes, large.activation_bytes)
    return Sized(peaks, activations, line(small.extra_bytes, large.extra_bytes))
