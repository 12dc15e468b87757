"""Updating each parameter during the backward pass."""

from functools import partial

from optlab.schema.result import Evidence
from optlab.worker.train.wrapped import InBackwardUpdater
from optlab.worker.treatments.base import Treatment
from optlab.worker.treatments.master_weights import WrappedPrecision


class InBackwardTreatment(Treatment):
    def apply(self) -> None:
        precision = self.run.treatments["precision"]
        inner = precision.wrap if isinstance(precision, WrappedPrecision) else None
        self.run.make_updater = partial(InBackwardUpdater, inner=inner)

    def timing_starts(self) -> None:
        if isinstance(updater := self.run.updater, InBackwardUpdater):
            updater.live.stop()

    def evidence(self) -> list[Evidence]:
        updater, claim = self.run.updater, "one gradient alive at a time"
        if not isinstance(updater, InBackwardUpdater):
            return [self.saw(claim, "another technique make the updates", False)]
        live = updater.live
        observed = (
            f"at most {live.peak_count} of {len(updater.params)} at once, "
            f"taking {live.peak_bytes:,} bytes"
        )
        return [self.saw(claim, observed, live.peak_count == 1)]
