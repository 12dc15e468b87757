"""The short trials that turn a budget of seconds or epochs into steps."""

from optlab.errors import InvalidError
from optlab.nn.roles import find_roles
from optlab.worker.meters.flops import count_values
from optlab.worker.process.recorder import TrialContext
from optlab.worker.train.build import build, start
from optlab.worker.train.loop import Training

_FEWEST_STEPS = 3
_LONGEST_WAIT = 30
"""As a multiple of the calibration's seconds: how long it waits for a whole period, or 3 steps."""


class _Calibrated(Exception):
    pass


class _Calibration(Training):
    """Takes ordinary steps, without evaluating, until `train.seconds` of them have been timed."""

    def _evaluate_if_due(self) -> None:
        pass

    def paused(self) -> None:
        [timed] = self.run.ranks.max([sum(seconds for _, seconds in self.clock.blocks)])
        share = timed / (self.settings.seconds or 1)
        whole = self.clock.steps >= max(self.period, _FEWEST_STEPS)
        if share >= (1 if whole else _LONGEST_WAIT):
            raise _Calibrated


def time_steps(context: TrialContext) -> None:
    """Records the cell's timing, and the compile time of a cell that has one."""
    training = _Calibration(build(context))
    run = training.run
    flops = run.flops_per_value * count_values(run.feed.first().data)
    context.recorder.figures["flops_per_sample"] = flops / run.cell.train.batch_size
    context.recorder.lr = training.scheduler.peaks[0] or None
    embeddings = find_roles(run.model)["embeddings"]
    context.recorder.details["trains_embeddings"] = any(each.requires_grad for each in embeddings)
    try:
        training.train()
    except _Calibrated:
        pass
    finally:
        training.batches = None  # which ends the loader's processes
    training.record_costs()


def count_samples(context: TrialContext) -> None:
    """Records the samples of an epoch. Overlapping windows of text declare fewer than they have."""
    data = start(context).workload.train
    if not getattr(data, "has_epochs", hasattr(data, "__len__")):
        raise InvalidError("its training data has no length. Give the budget as train.samples.")
    count = getattr(data, "samples_per_epoch", None) or len(data)  # type: ignore[arg-type]
    context.recorder.figures["samples_per_epoch"] = count
