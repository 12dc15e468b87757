"""Learning-rate schedules."""

from torch import Tensor
from torch.optim import Optimizer

from optlab.optim.schedules import lr_factor
from optlab.schema.settings import Train


class Scheduler:
    """Sets each group's lr from the count of applied updates, so a skipped step leaves it alone."""

    def __init__(self, optimizer: Optimizer, train: Train) -> None:
        self._optimizer = optimizer
        self._train = train
        self.peaks = [float(group.get("lr") or 0.0) for group in optimizer.param_groups]

    def prepare(self, updates: int) -> None:
        """Set the lr for the update that follows `updates` applied ones."""
        schedule, steps = self._train.schedule, self._train.steps
        warmup = schedule.warmup_steps(steps)
        factor = lr_factor(
            updates, schedule.name, steps, warmup, schedule.min_ratio, schedule.decay
        )
        for group, peak in zip(self._optimizer.param_groups, self.peaks, strict=True):
            if isinstance(group.get("lr"), Tensor):
                group["lr"].fill_(peak * factor)  # a new float would recompile a compiled step
            elif peak:
                group["lr"] = peak * factor
