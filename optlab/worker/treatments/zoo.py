"""Verifying that each optimizer of the `zoo` extra did what sets it apart from AdamW."""

import math
from typing import Any

from torch import Tensor

from optlab.optim.dtensors import local
from optlab.optim.groups import ParamGroup
from optlab.schema.result import Evidence
from optlab.worker.treatments.optimizer import MuonTreatment, OptimizerTreatment

_KRON_EVERY_STEP_UNTIL = 500


class _StateTreatment(OptimizerTreatment):
    claim: str

    def shows_it(self, state: dict[str, Any], group: ParamGroup) -> bool:
        """Whether one tensor's state shows the claim."""
        raise NotImplementedError

    def evidence(self) -> list[Evidence]:
        shown = [
            self.shows_it(state, group)
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            for param in group["params"]
            if (state := optimizer.state.get(param))
        ]
        observed = f"that for {sum(shown)} of {len(shown)} tensors"
        return [*super().evidence(), self.saw(self.claim, observed, any(shown))]


def _is_nonzero(tensor: Tensor | None) -> bool:
    return tensor is not None and bool(local(tensor).any())


def _mixes_coordinates(factors: list[Any]) -> bool:
    matrices = (each for each in factors if isinstance(each, Tensor) and each.ndim == 2)
    return any(each.count_nonzero() > len(each) for each in matrices)


class SOAPTreatment(_StateTreatment):
    claim = "moments in a rotated basis"

    def apply(self) -> None:
        super().apply()
        self.period = math.lcm(*self.values_of("precondition_frequency"))

    def shows_it(self, state: dict[str, Any], group: ParamGroup) -> bool:
        return _mixes_coordinates(state.get("Q", []))


class KronTreatment(_StateTreatment):
    claim = "a fitted triangular preconditioner"

    def apply(self) -> None:
        super().apply()
        self.period = self.options.get("precondition_frequency", 1)
        if "precondition_frequency" not in self.options:
            self.run.recorder.notes.append(
                f"Its step time holds for this length of run: it fits its factors in each of the "
                f"first {_KRON_EVERY_STEP_UNTIL} steps, and then more and more rarely. Set "
                "precondition_frequency for a steady cost."
            )

    def shows_it(self, state: dict[str, Any], group: ParamGroup) -> bool:
        return _mixes_coordinates(state.get("Q", []))


class NorMuonTreatment(_StateTreatment, MuonTreatment):
    claim = "normalised rows"

    def shows_it(self, state: dict[str, Any], group: ParamGroup) -> bool:
        return _is_nonzero(state.get("second_momentum_buffer"))


class AdEMAMixTreatment(_StateTreatment):
    claim = "a slow momentum in the update"

    def apply(self) -> None:
        steps = self.run.cell.train.steps
        self.options.setdefault("t_alpha_beta3", steps)
        super().apply()
        if steps < (memory := round(1 / (1 - self.options["betas"][2]))):
            self.run.recorder.notes.append(
                f"Its slow momentum averages over {memory:,} steps, so {steps:,} show little of it."
            )

    def shows_it(self, state: dict[str, Any], group: ParamGroup) -> bool:
        return _is_nonzero(state.get("exp_avg_slow")) and group["alpha"] > 0


class MARSTreatment(_StateTreatment):
    claim = "gradients corrected by their last change"

    def shows_it(self, state: dict[str, Any], group: ParamGroup) -> bool:
        last = state.get("last_grad")
        return last is not None and last.ndim > 1 and _is_nonzero(last) and group["gamma"] > 0


class LionTreatment(_StateTreatment):
    claim = "a momentum and no second moment"

    def shows_it(self, state: dict[str, Any], group: ParamGroup) -> bool:
        return set(state) == {"exp_avg"} and _is_nonzero(state["exp_avg"])
