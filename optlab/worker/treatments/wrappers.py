"""Treatments of the optimizer wrappers: master weights, lean fp16, and stepping in backward."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optlab.catalog.precision import SCALER_OPTIONS
from optlab.catalog.traits import Trait
from optlab.optim.dtensors import is_sharded
from optlab.optim.half_precision import HALF
from optlab.optim.loss_scaler import DynamicLossScaler
from optlab.optim.master_weights import MasterWeights
from optlab.optim.memory_efficient import MemoryEfficientFP16
from optlab.optim.wrapper import MakeOptimizer
from optlab.schema.result import Evidence
from optlab.worker.meters.storage import dtype_name, in_pieces, total_bytes
from optlab.worker.train.footprint import count_parameters
from optlab.worker.train.updater import number
from optlab.worker.train.wrapped import HalfPrecisionUpdater, InBackwardUpdater
from optlab.worker.treatments.base import Treatment, in_words
from optlab.worker.treatments.precision import Precision


class WrappedPrecision(Precision):
    """Records the dtypes of the tensors that the optimizers get in their first step."""

    kept = ("_stepped", "copy_bytes")

    def wrap(self, groups: Any, make_optimizer: MakeOptimizer) -> Optimizer:
        raise NotImplementedError

    def storage_evidence(self) -> list[Evidence]:
        raise NotImplementedError

    def apply(self) -> None:
        super().apply()
        self.run.make_updater = partial(HalfPrecisionUpdater, wrap=self.wrap)

    def scaler(self) -> DynamicLossScaler | None:
        if Trait.SCALES_LOSS not in self.choice.traits:
            return None
        return DynamicLossScaler(
            **{key: self.options[key] for key in SCALER_OPTIONS if key in self.options},
            world_size=self.run.ranks.size,
            accumulation=self.run.cell.train.accumulation,
        )

    def ready(self) -> None:
        updater = self.run.updater
        self.halves = [param for param in updater.params if param.dtype in HALF]
        if not self.halves:
            self.run.recorder.notes.append("Its trainable weights are fp32, and need no copies.")
        self._stepped: Counter[str] = Counter()
        self.copy_bytes: int | None = None
        self._watches = {
            optimizer: optimizer.register_step_pre_hook(self._on_step)
            for optimizer in updater.optimizers()
        }
        self._unseen = set(self._watches)

    def _on_step(self, optimizer: Optimizer, *_arguments: Any) -> None:
        if optimizer not in self._unseen:
            return
        self._unseen.remove(optimizer)
        for tensor in _held([optimizer]):
            self._stepped[dtype_name(tensor.dtype)] += tensor.numel()
        if self.copy_bytes is None:
            self.copy_bytes = total_bytes(self.copies())

    def timing_starts(self) -> None:
        for handle in self._watches.values():
            handle.remove()

    def copies(self) -> list[Tensor]:
        """The tensors that the optimizers hold in place of the model's own."""
        own = set(self.run.updater.params)
        return [tensor for tensor in _held(self.run.updater.optimizers()) if tensor not in own]

    def evidence(self) -> list[Evidence]:
        found = super().evidence()
        if not self.run.trains:
            return found
        seen = in_words(self._stepped)
        holds = set(self._stepped) - {"float64"} == {"float32"}
        found.append(self.saw("updates in float32", seen, holds))
        if Trait.SCALES_LOSS in self.choice.traits:
            found.append(self._scale_evidence())
        return found + self.storage_evidence()

    def _scale_evidence(self) -> Evidence:
        wanted = self.options["init_scale"]
        seen = getattr(self.run.updater, "first_loss_gradient", None)
        # A loss in fp16 rounds the scale, or overflows at once; the scaler then lowers it.
        holds = seen is not None and bool(seen == torch.tensor(wanted).to(seen))
        observed = "no scale" if seen is None else f"a first scale of {seen.item():g}"
        return self.saw(f"a loss scaled by {wanted:g} at first", observed, holds)


class MasterPrecision(WrappedPrecision):
    def wrap(self, groups: Any, make_optimizer: MakeOptimizer) -> Optimizer:
        scaler, flatten = self.scaler(), self.options["flatten"]
        # Without a scaler the check only finds divergence a step sooner, and would stall a GPU.
        check = scaler is not None or self.run.device.type == "cpu"
        return MasterWeights(groups, make_optimizer, scaler, flatten, check_finite=check)

    def storage_evidence(self) -> list[Evidence]:
        if not self.halves:
            return []
        masters = [master.detach() for master in self.run.updater.master_weights()]
        wanted, kept = count_parameters(self.halves), sum(map(torch.numel, masters))
        if self.run.has(Trait.PARTITIONS):  # each rank has a slice, with padding
            kept = min(wanted, sum(self.run.ranks.gather(kept)))
        dtype = self.run.weight_dtype
        # torch 2.11 has == for sharded tensors, and no !=.
        # In pieces, since a flat copy is as large as the model.
        pieces = [x for each in masters for x in ([each] if is_sharded(each) else in_pieces(each))]
        equal = sum(int(number((each == each.to(dtype).float()).sum())) for each in pieces)
        finer = sum(map(torch.numel, masters)) - equal
        observed = (
            f"{kept:,} master values for {wanted:,} weights, {finer:,} of them with extra precision"
        )
        claim = "master weights with more precision than the model's"
        found = [self.saw(claim, observed, kept == wanted and finer > 0)]
        if self.options["flatten"]:
            groups = len(self.run.updater.optimizer.param_groups)
            flat = len(masters) <= groups and all(master.ndim == 1 for master in masters)
            observed = f"{len(masters)} copies in {groups} groups"
            found.append(self.saw("one flat copy per group", observed, flat))
        return found


class LeanPrecision(WrappedPrecision):
    def wrap(self, groups: Any, make_optimizer: MakeOptimizer) -> Optimizer:
        return MemoryEfficientFP16(groups, make_optimizer, self.scaler())

    def storage_evidence(self) -> list[Evidence]:
        # Each of the other tensors keeps a placeholder of one value.
        allowed = 4 * (max(map(torch.numel, self.halves), default=0) + len(self.halves))
        seen = self.copy_bytes or 0
        observed = f"{seen:,} bytes of copies during a step"
        return [self.saw("an fp32 copy of one tensor at most", observed, seen <= allowed)]


def _held(optimizers: list[Optimizer]) -> list[Tensor]:
    return [
        p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
    ]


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
            return [self.saw(claim, "updates made by another technique", False)]
        live = updater.live
        observed = (
            f"at most {live.peak_count} of {len(updater.params)} at once, "
            f"taking {live.peak_bytes:,} bytes"
        )
        return [self.saw(claim, observed, live.peak_count == 1)]
