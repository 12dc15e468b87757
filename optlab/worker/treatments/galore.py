"""Verifying GaLore: what was projected, at which rank, how often, and in how many bits."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optlab.catalog.optimizers.galore import projected_shapes
from optlab.errors import InvalidError
from optlab.optim.groups import ParamGroup
from optlab.schema.result import Evidence
from optlab.worker.meters.storage import paged_bytes, plain_tensors, total_bytes
from optlab.worker.train.placement import move_model
from optlab.worker.treatments.optimizer import OptimizerTreatment

_SIDES = ("left", "right")


@dataclass(frozen=True)
class _Matrix:
    """A projected matrix that has trained, with the shapes that its options imply."""

    param: Tensor
    state: dict[str, Any]
    options: dict[str, Any]
    moment_shape: tuple[int, ...]
    basis_sizes: list[int]
    rank: int

    def stored(self, part: str) -> list[Tensor]:
        return [self.state[key] for side in _SIDES if (key := f"{side}_{part}") in self.state]

    @property
    def is_projected(self) -> bool:
        """Read from the tensors in the state, and not from what the optimizer says of itself."""
        if "exp_avg_sq_row" in self.state:
            shape = (*self.state["exp_avg_sq_row"].shape, *self.state["exp_avg_sq_col"].shape)
        else:
            shape = tuple(self.state["exp_avg_sq"].shape)
        bases = self.stored("basis") or self.stored("codes")
        return shape == self.moment_shape and len(bases) == len(self.basis_sizes)


class GaLoreTreatment(OptimizerTreatment):
    def apply(self) -> None:
        super().apply()
        self.period = max(self.values_of("update_proj_gap"))
        parallel = self.run.cell.choices["parallel"]
        if self.options.get("int8_weights") and parallel.name != "single":
            raise InvalidError(
                f"{self.choice.label}: int8_weights replaces weights that "
                f"{parallel.label} already holds. Drop either."
            )

    def make_groups(self) -> list[ParamGroup]:
        groups = super().make_groups()
        if self.options.get("int8_weights"):  # which the grouping has just quantized
            move_model(self.run)
        return groups

    def evidence(self) -> list[Evidence]:
        matrices = self._matrices()
        projected = [matrix for matrix in matrices if matrix.is_projected]
        found = [self._projection(projected, len(matrices))]
        if projected:
            found.append(self._refreshes(projected))
            if packed := [matrix for matrix in projected if matrix.options.get("proj_quant")]:
                found.append(self._packed_bases(packed))
            if self.options.get("int8_weights"):
                found.append(self._int8_weights(projected))
            self._add_notes(projected)
        if self.options.get("is_paged"):
            paged = paged_bytes(self.state())
            observed = f"{paged:,} paged bytes (moments under 100,000 values are never paged)"
            found.append(self.saw("state in paged memory", observed, paged > 0))
        return found + super().evidence()

    def _matrices(self) -> list[_Matrix]:
        found = []
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                own = {
                    key: group[key]
                    for rule in self.rules.values()
                    for key in rule.keys() & group.keys()
                }
                options = self.options | own
                for param in group["params"] if group.get("project", True) else ():
                    moment, bases = projected_shapes(tuple(param.shape), options)
                    if bases and (state := optimizer.state.get(param)):
                        sizes = [math.prod(basis) for basis in bases]
                        found.append(_Matrix(param, state, options, moment, sizes, bases[0][1]))
        return found

    def _asked(self, key: str) -> str:
        return " or ".join(map(str, self.values_of(key)))

    def _projection(self, projected: list[_Matrix], chosen: int) -> Evidence:
        self.run.recorder.figures["projected_tensors"] = len(projected)
        observed = f"{len(projected)} of {chosen} chosen matrices with such moments"
        if projected:
            ranks = [matrix.rank for matrix in projected]
            self.run.recorder.figures["projection_rank"] = max(ranks)
            observed += f", at rank {_span(ranks)}"
        claim = f"moments projected to rank {self._asked('rank')}"
        return self.saw(claim, observed, 0 < len(projected) == chosen)

    def _refreshes(self, projected: list[_Matrix]) -> Evidence:
        def on_schedule(matrix: _Matrix) -> bool:
            state, gap = matrix.state, matrix.options["update_proj_gap"]
            count, due = state.get("refreshes", 0), math.ceil(state["step"] / gap)
            if state.get("update_proj_gap", gap) == gap:
                return count == due
            # Only a full queue of cosines may widen a gap.
            return matrix.options.get("queue_size", math.inf) < count <= due

        states = [matrix.state for matrix in projected]
        counts = [state.get("refreshes", 0) for state in states]
        self.run.recorder.figures["projection_refreshes"] = statistics.fmean(counts)
        claim = f"a new basis every {self._asked('update_proj_gap')} steps"
        if "queue_size" in self.options:
            claim += ", or less often once it converges"
        observed = f"{_span(counts)} per matrix in {_span(state['step'] for state in states)} steps"
        return self.saw(claim, observed, all(map(on_schedule, projected)))

    def _packed_bases(self, projected: list[_Matrix]) -> Evidence:
        sizes = [size for matrix in projected for size in matrix.basis_sizes]
        held = total_bytes(
            [matrix.stored("codes") + matrix.stored("basis") for matrix in projected]
        )
        packed = sum(
            math.ceil(size * matrix.options["proj_bits"] / 8)
            for matrix in projected
            for size in matrix.basis_sizes
        )
        observed = f"{8 * held / sum(sizes):.3g} bits per value in {held:,} bytes"
        return self.saw(f"bases in {self._asked('proj_bits')} bits", observed, held == packed)

    def _int8_weights(self, projected: list[_Matrix]) -> Evidence:
        weights = [matrix.param for matrix in projected]
        count = sum(any(t.dtype == torch.uint8 for t in plain_tensors(each)) for each in weights)
        size = total_bytes(weights) / sum(weight.numel() for weight in weights)
        observed = f"{count} of {len(weights)} in int8, at {size:.3g} bytes per value"
        return self.saw("projected weights in int8", observed, count == len(weights))

    def _add_notes(self, projected: list[_Matrix]) -> None:
        notes, total = self.run.recorder.notes, len(projected)
        if whole := sum(matrix.rank == min(matrix.param.shape) for matrix in projected):
            notes.append(
                f"{whole} of {total} projected matrices keep their full rank, so GaLore adds a "
                "basis to their state and saves nothing. Lower the rank."
            )
        if "min_8bit_size" in self.options:
            wide = sum(matrix.state["exp_avg"].dtype != torch.uint8 for matrix in projected)
            if wide:
                notes.append(
                    f"{wide} of {total} projected matrices keep fp32 moments, which have fewer "
                    f"than min_8bit_size ({self.options['min_8bit_size']}) values."
                )
        gaps = [matrix.state.get("update_proj_gap", self.period) for matrix in projected]
        if max(gaps) > self.period:
            notes.append(
                f"The lazy refresh widened the gap from {self.period} to as much as {max(gaps)} "
                "steps, so its speed is the mean of this run, and a longer one would be faster."
            )
        if skipped := max(getattr(each, "skipped_steps", 0) for each in self.optimizers):
            notes.append(f"GaLore skipped {skipped} steps for gradients that were not finite.")


def _span(values: Iterable[int]) -> str:
    ordered = sorted(values)
    return str(ordered[0]) if ordered[0] == ordered[-1] else f"{ordered[0]} to {ordered[-1]}"
