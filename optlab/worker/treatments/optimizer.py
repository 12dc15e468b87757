"""Building any optimizer, and verifying its declared traits."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from optlab.catalog import OptimizerTechnique
from optlab.catalog.recipe import seeded_optimizer
from optlab.catalog.traits import Trait
from optlab.errors import InvalidError
from optlab.nn import find_head
from optlab.optim.factory import base_lr, construct, group_model, group_rules
from optlab.optim.groups import ParamGroup
from optlab.optim.schedules import is_schedule_free
from optlab.schema.result import Evidence
from optlab.worker.meters.storage import bytes_by_dtype, paged_bytes, plain_tensors, state_of
from optlab.worker.train.updater import number
from optlab.worker.treatments.base import Context, Treatment, in_words
from optlab.worker.treatments.param_groups import GroupWatch
from optlab.worker.treatments.swaps import note_no_head

_STATISTICS_BATCHES = 50


class OptimizerTreatment(Treatment):
    def apply(self) -> None:
        entry, train = self.choice.technique, self.run.cell.train
        assert isinstance(entry, OptimizerTechnique)
        self.entry = entry
        if Trait.SCHEDULE_FREE in self.choice.traits and "warmup_steps" in entry.options:
            self.options.setdefault("warmup_steps", train.schedule.warmup_steps(train.steps))
        if entry.recipe is seeded_optimizer:
            self.options.setdefault("seed", self.run.context.trial.seed)
        with self._refusals():
            self.rules = group_rules(entry, self.options)
            self._watch = GroupWatch(self, self.rules)
        self.run.make_groups = self.make_groups
        self.run.make_optimizer = self.make_optimizer

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise InvalidError(f"{self.choice.label}: {error}") from error

    def values_of(self, key: str) -> list[Any]:
        """An option's value, and then the others that groups give it."""
        given = (self.options, *self.rules.values())
        return list(dict.fromkeys(each[key] for each in given if key in each))

    def make_groups(self) -> list[ParamGroup]:
        names = not self.run.has(Trait.FLATTENS)  # A flat vector has no name.
        with self._refusals():
            return group_model(self.entry, self.run.model, self.options, names)

    def make_optimizer(self, groups: Any) -> Optimizer:
        wanted = self._watch.wanted(groups)
        with self._refusals():
            optimizer = construct(self.entry, groups, self.options, self.run.model, self._note)
        self._watch.check(optimizer, wanted)
        return optimizer

    def _note(self, text: str) -> None:
        if text not in self.run.recorder.notes:  # Some wrappers build an optimizer for each tensor.
            self.run.recorder.notes.append(text)

    def ready(self) -> None:
        self.optimizers = self.run.updater.optimizers()
        self.averages = is_schedule_free(self.optimizers[0])
        self._find_base_lr()
        if self.averages and self._batch_norms():
            self.run.feed.kept_batches = _STATISTICS_BATCHES
        self.run.updater.scheduled = not self.averages
        self.first_d = number(self._group["d"]) if "d" in self._group and self._finds_lr else None
        self._gap: float | None = None

    def _find_base_lr(self) -> None:
        """The row and the curve show the base lr, which may be that of no group."""
        self._shown, self._to_base = (self.optimizers[0], 0), 1.0
        if not self.rules:
            return
        base = base_lr(self.entry, self.options) or self.optimizers[0].defaults.get("lr")
        rates = [
            ((optimizer, index), float(group["lr"]))
            for optimizer in self.optimizers
            for index, group in enumerate(optimizer.param_groups)
            if group.get("lr")
        ]
        if base and rates:
            self._shown, rate = min(rates, key=lambda each: each[1] != base)
            self.run.recorder.lr, self._to_base = float(base), float(base) / rate

    @property
    def _group(self) -> ParamGroup:
        optimizer, index = self._shown  # Loading a state replaces the dictionaries.
        return optimizer.param_groups[index]

    @property
    def _finds_lr(self) -> bool:
        return Trait.LEARNING_RATE_FREE in self.choice.traits or (
            self.entry.open_options and "d0" in self._group
        )

    def curves(self) -> dict[str, Tensor | float]:
        group = self._group
        lr = group.get("scheduled_lr", group.get("lr"))
        if lr is None:
            return {}
        points = {"lr": lr if self._to_base == 1 else lr * self._to_base}
        if self.first_d is not None:
            points |= {"d": group["d"], "d_lr": group["d"] * lr}
        return {name: x.clone() if isinstance(x, Tensor) else x for name, x in points.items()}

    def evaluation_context(self) -> Context:
        return self._averaged_weights() if self.averages else None

    @contextmanager
    def _averaged_weights(self) -> Iterator[None]:
        updater = self.run.updater
        weights = list(plain_tensors([updater.params, updater.master_weights()]))
        saved = [weight.detach().to("cpu", copy=True) for weight in weights]
        switch: Any = updater.optimizer
        self.run.updating = True
        switch.eval()
        self._gap = sum(
            float((weight.cpu().float() - before.float()).square().sum())
            for weight, before in zip(weights, saved, strict=True)
        )
        try:
            self._refresh_batch_norms()
            yield
        finally:
            switch.train()
            # Switching back rounds, by up to 0.01 in bf16, and evaluation must not change the run.
            for weight, before in zip(weights, saved, strict=True):
                weight.copy_(before)
            self.run.updating = False

    def _batch_norms(self) -> list[_BatchNorm]:
        """Those in eval mode are frozen, and keep their statistics."""
        return [x for x in self.run.model.modules() if isinstance(x, _BatchNorm) and x.training]

    def _refresh_batch_norms(self) -> None:
        """BatchNorm's statistics belong to the training point, not to the averaged weights."""
        run = self.run
        if not (norms := self._batch_norms()):
            return
        momenta = [norm.momentum for norm in norms]
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum = None
        for batch in islice(run.feed.again(), _STATISTICS_BATCHES):
            with run.entering("forward_context"):
                run.objective(run.place(batch.data))
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum

    def state(self) -> list[Any]:
        return [state_of(optimizer) for optimizer in self.optimizers]

    def evidence(self) -> list[Evidence]:
        found = list(self._watch.evidence())
        if Trait.LOW_BIT_STATE in self.choice.traits:
            found.append(self._low_bit_evidence())
        if self._finds_lr:
            first, last = self.first_d or 0.0, number(self._group.get("d", 0.0))
            found.append(
                self.saw("d to grow", f"d going from {first:.3g} to {last:.3g}", last > first)
            )
        if Trait.SCHEDULE_FREE in self.choice.traits and self._gap is not None:
            observed = f"weights {self._gap**0.5:.3g} away from the training point"
            found.append(self.saw("evaluation at the averaged weights", observed, self._gap > 0))
        if self.entry.fixed.get("fused"):
            fused = all(g.get("fused") for each in self.optimizers for g in each.param_groups)
            found.append(
                self.saw("the fused kernel", "a fused step" if fused else "an unfused step", fused)
            )
        return found

    def _low_bit_evidence(self) -> Evidence:
        sizes = bytes_by_dtype(self.state())
        total = sum(sizes.values())
        low = sum(size for name, size in sizes.items() if getattr(torch, name).itemsize == 1)
        self.run.recorder.figures["low_bit_state_share"] = low / total if total else 0.0
        observed = f"state bytes that are {in_words(sizes)}"
        if not low:
            observed += " (small tensors keep full-precision state)"
        elif low < total / 2:
            self.run.recorder.notes.append(
                f"Only {low / total:.0%} of its state bytes are low-bit."
            )
        return self.saw("state in 8 bits or fewer", observed, low > 0)


class PagedTreatment(OptimizerTreatment):
    def evidence(self) -> list[Evidence]:
        # bitsandbytes marks state as paged on a CPU too, where nothing pages.
        paged = paged_bytes(self.state()) if self.run.device.type == "cuda" else 0
        observed = f"{paged:,} paged bytes (tensors under 100,000 values are never paged)"
        return [*super().evidence(), self.saw("state in paged memory", observed, paged > 0)]


class MuonTreatment(OptimizerTreatment):
    def evidence(self) -> list[Evidence]:
        states = [state for optimizer in self.optimizers for state in optimizer.state.values()]
        count = sum("momentum_buffer" in state for state in states)
        observed = f"{count} of {len(states)} tensors under Muon, and the rest under AdamW"
        if find_head(self.run.model) is None:
            note_no_head(self)
        if "bfloat16" not in self.run.context.host.native_dtypes:
            self.run.recorder.notes.append(
                "Muon orthogonalises in bf16, which this device emulates, so its step is slow here."
            )
        return [*super().evidence(), self.saw("orthogonalised updates", observed, count > 0)]
