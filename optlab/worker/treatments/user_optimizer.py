"""Users' own optimizers, which declare no traits, so their needs show only once they are built."""

from collections.abc import Iterator
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import LBFGS, Optimizer

from optlab.catalog.traits import Trait
from optlab.errors import InvalidError
from optlab.schema.result import Evidence
from optlab.worker.train.closures import ClosureUpdater, needs_closure, needs_graph
from optlab.worker.train.run import Run
from optlab.worker.train.updater import StandardUpdater, Updater
from optlab.worker.treatments.base import Context
from optlab.worker.treatments.optimizer import OptimizerTreatment

_OWN_THE_STEP = {
    Trait.SCALES_LOSS: "scales the loss of a single pass",
    Trait.FP32_COPIES: "hands it copies of the weights that the passes use",
    Trait.RELEASES_GRADIENTS: "updates during the one backward pass",
    Trait.DISTRIBUTED: "shares the gradients of a single plain pass between ranks",
    Trait.STEP_ALONE: "times no passes",
}
_NO_SECOND_DERIVATIVE = dict.fromkeys(
    (
        Trait.COMPILED,
        Trait.REPLACES_LINEARS,
        Trait.FP8_LINEARS,
        Trait.RECOMPUTES,
        Trait.READS_HEAD_WEIGHT,
    ),
    "has a backward pass of its own, which is not differentiated here",
)


class UserOptimizerTreatment(OptimizerTreatment):
    _updater: ClosureUpdater | None = None

    def apply(self) -> None:
        super().apply()
        if self.run.make_updater is StandardUpdater:
            self.run.make_updater = self._make_updater

    def make_optimizer(self, groups: Any) -> Optimizer:
        optimizer = super().make_optimizer(groups)
        if reasons := list(self._conflicts(optimizer)):
            raise InvalidError(" ".join(reasons))
        return optimizer

    def _conflicts(self, optimizer: Optimizer) -> Iterator[str]:
        cell, label = self.run.cell, self.choice.label
        if needs_graph(optimizer):
            need, causes = "differentiates the gradient", _OWN_THE_STEP | _NO_SECOND_DERIVATIVE
        elif needs_closure(optimizer):
            need, causes = "repeats the passes through a closure", _OWN_THE_STEP
        else:
            return
        for choice in (cell.measure, *cell.choices.values()):
            if cause := next((causes[each] for each in causes if each in choice.traits), None):
                yield f"{label} {need}; {choice.axis}: {choice.name} {cause}. Drop either."
        if getattr(self.run.treatments.get("compile"), "captures", False):
            yield f"{label} {need}; each replay of a CUDA graph overwrites the last. Drop either."
        if isinstance(optimizer, LBFGS) and cell.train.clip:
            yield (
                f"{label} takes the curvature from differences of gradients, which clipping would "
                "falsify. Set train.clip to 0."
            )

    def _make_updater(self, run: Run) -> Updater:
        optimizer = run.make_optimizer(run.make_groups())
        if not needs_closure(optimizer) and not needs_graph(optimizer):
            return StandardUpdater(run, optimizer)
        self._updater = ClosureUpdater(run, optimizer)
        if self._updater.keeps_graph:
            self.period = getattr(optimizer, "update_period", 1)
            run.recorder.notes.append(
                "Each backward pass kept its graph, and any attention ran on torch's math kernel, "
                "since the fused ones have no second derivative."
            )
        return self._updater

    def micro_batch_context(self, last: bool) -> Context:
        return sdpa_kernel(SDPBackend.MATH) if self._updater and self._updater.keeps_graph else None

    def evidence(self) -> list[Evidence]:
        found, updater = super().evidence(), self._updater
        if updater is None:
            return found
        recorder = self.run.recorder
        recorder.details["step_needs"] = ["graph"] * updater.keeps_graph
        if updater.takes_closure:
            first = [] if updater.calls_closure_first else ["gradients"]
            recorder.details["step_needs"] += ["closure", *first]
            passes = 1 + updater.repeats / updater.steps
            recorder.notes.append(
                f"A step made {passes:.3g} forward and backward passes on average. Its time "
                "includes them all, and those after the first count as the optimizer's."
            )
            observed = f"{updater.calls} calls in {updater.steps} steps"
            found.append(self.saw("calls of the closure", observed, updater.calls > 0))
        return found
