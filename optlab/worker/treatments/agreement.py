"""Checking that a compiled pass matches the eager one."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optlab.catalog.traits import Trait
from optlab.worker.meters.devices import random_state
from optlab.worker.meters.distance import relative_error
from optlab.worker.meters.storage import plain_tensors
from optlab.worker.train.dry_run import forward_pass
from optlab.worker.train.run import Run

_DRAWS = 6
_NOISE_FACTOR = 5
"""Compiled code draws other dropout masks, so it may differ by this multiple of eager's noise.
"""

# Fusing changes where rounding happens, and a quantizer turns that into whole steps. A mean loss
# hides most errors, so its limit is the tightest.
_LIMITS = {
    "exact": {"loss": 1e-3, "output": 1e-3, "gradient norm": 0.1},
    "rounded": {"loss": 0.05, "output": 0.1, "gradient norm": 0.5},
    "quantized": {"loss": 0.05, "output": 0.3, "gradient norm": 0.5},
}
_SMALLEST_LOSS = 0.01

Values = dict[str, Tensor]


def whole_pass(run: Run, batch: Any) -> Tensor:
    """Forward, and in training backward. The gradients stay on the model."""
    output = forward_pass(run, batch)
    if run.trains:
        output.backward()
    return output.detach()


def take_values(run: Run, output: Tensor) -> Values:
    """Copy the values to compare to the CPU, outside the peak, and drop the gradients."""
    values = {"loss" if run.trains else "output": output.to("cpu", copy=True)}
    if run.trains:
        gradients = [param.grad for param in run.model.parameters() if param.grad is not None]
        norms = [
            float(
                torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32))
            )
            for part in plain_tensors(
                [g.coalesce().values() if g.is_sparse else g for g in gradients]
            )
        ]
        values["gradient norm"] = torch.tensor(math.hypot(*norms), dtype=torch.float64)
        run.model.zero_grad(set_to_none=True)
    return values


@dataclass(frozen=True)
class Agreement:
    name: str
    error: float
    allowed: float


class EagerPass:
    """An eager reference pass, with tolerances widened if the model uses random numbers."""

    def __init__(self, run: Run, batch: Any) -> None:
        self._limits = dict(_LIMITS[_arithmetic(run)])
        with run.eagerly():
            before = random_state(run.device)
            self._values = take_values(run, whole_pass(run, batch))
            if not all(map(torch.equal, before, random_state(run.device))):
                draws = [
                    self._errors(take_values(run, whole_pass(run, batch))) for _ in range(1, _DRAWS)
                ]
                for name in draws[0]:
                    self._limits[name] += _NOISE_FACTOR * max(draw[name] for draw in draws)

    def compare(self, values: Values) -> list[Agreement]:
        return [Agreement(name, x, self._limits[name]) for name, x in self._errors(values).items()]

    def _errors(self, values: Values) -> dict[str, float]:
        return {
            name: relative_error(values[name], eager, floor=_SMALLEST_LOSS * (name == "loss"))
            for name, eager in self._values.items()
            if eager.isfinite().any()  # an overflow in eager mode leaves nothing to compare with
        }


def _arithmetic(run: Run) -> str:
    if run.has(Trait.REPLACES_LINEARS) or run.has(Trait.FP8_LINEARS):
        return "quantized"
    half = (run.autocast_dtype or run.weight_dtype) != torch.float32
    return "rounded" if half or getattr(run.treatments["precision"], "tf32", False) else "exact"
