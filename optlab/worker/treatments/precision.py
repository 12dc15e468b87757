"""The precisions that torch has built in. Other precisions extend `Precision`."""

from collections import Counter
from functools import partial

import torch
from torch import Tensor

from optlab.schema.result import Evidence
from optlab.worker.meters.storage import dtype_name, plain_tensors
from optlab.worker.train.dtypes import cast_model
from optlab.worker.train.tf32 import allow_tf32, rounding_operators
from optlab.worker.train.updater import ScaledUpdater
from optlab.worker.treatments.base import Context, Treatment, in_words

_SAMPLED_VALUES = 4096


class Precision(Treatment):
    """Casts and moves the model. The options `weights` and `autocast` name dtypes."""

    tf32 = False

    def apply(self) -> None:
        run = self.run
        allow_tf32(self.tf32)
        if autocast := self.options.get("autocast"):
            run.autocast_dtype = getattr(torch, autocast)
        cast_model(run, getattr(torch, self.options.get("weights", "float32")))
        self.compute = dtype_name(run.autocast_dtype or run.weight_dtype)
        if self.compute != "float32" and self.compute not in run.context.host.native_dtypes:
            run.recorder.emulated = True

    def forward_context(self) -> Context:
        dtype = self.run.autocast_dtype
        return torch.autocast(self.run.device.type, dtype) if dtype else None

    def curves(self) -> dict[str, Tensor | float]:
        scale = self.run.updater.loss_scale()
        return {} if scale is None else {"loss_scale": scale}

    def evidence(self) -> list[Evidence]:
        found = [self.weight_evidence(), self.matmul_evidence()]
        return [*found, self._rounding_evidence()] if self.compute == "float32" else found

    def weight_evidence(self) -> Evidence:
        """Most floating weights have the dtype; norms and adapters may rightly stay in fp32."""
        wanted = dtype_name(self.run.weight_dtype)
        sizes: Counter[str] = Counter()
        for param in self.run.model.parameters():
            if param.is_floating_point():
                sizes[dtype_name(param.dtype)] += getattr(param, "ds_numel", param.numel())
        holds = set(sizes) <= {wanted, "float64"} if wanted == "float32" else sizes[wanted] > 0
        return self.saw(f"weights in {wanted}", in_words(sizes), holds)

    def matmul_evidence(self) -> Evidence:
        shares = self.run.matmuls.shares()
        # What a workload computes in float64 is its own choice, under any precision.
        floats = {name: x for name, x in shares.items() if "float" in name and name != "float64"}
        if self.compute == "float32":
            holds = set(floats) <= {"float32"}
        elif floats:
            holds = floats.get(self.compute, 0) >= sum(floats.values()) / 2
        else:
            holds = self.run.autocast_dtype is None  # with no matmul, autocast did nothing
        return self.saw(f"matmuls in {self.compute}", in_words(shares), holds)

    def _rounding_evidence(self) -> Evidence:
        """cuDNN may decline TF32 for a convolution, so `tf32` asks it of the matmul alone."""
        rounded = rounding_operators(self.run.device)
        words = {True: "operands rounded to TF32", False: "operands kept to 24 bits"}
        observed = f"operands rounded in {' and '.join(rounded)}" if rounded else words[False]
        return self.saw(
            words[self.tf32], observed, "matmuls" in rounded if self.tf32 else not rounded
        )


class TensorFloat32(Precision):
    tf32 = True


class ScaledAutocast(Precision):
    def apply(self) -> None:
        super().apply()
        self.run.make_updater = partial(
            ScaledUpdater,
            init_scale=self.options["init_scale"],
            growth_interval=self.options["growth_interval"],
        )

    def curves(self) -> dict[str, Tensor | float]:
        updater = self.run.updater
        if isinstance(updater, ScaledUpdater) and updater.scaler.is_enabled():
            return {"loss_scale": updater.scale_on_device()}
        return super().curves()

    def evidence(self) -> list[Evidence]:
        if not self.run.trains:
            return super().evidence()
        scale = self.run.updater.loss_scale()
        observed = "no scale" if scale is None else f"a last scale of {scale:g}"
        return [*super().evidence(), self.saw("a scaled loss", observed, scale is not None)]


class PureHalf(Precision):
    """Half-precision weights with no master copy, so updates below half an ulp are lost."""

    kept = ("_lost", "_due")

    def apply(self) -> None:
        super().apply()
        self._samples: list[tuple[Tensor, Tensor, Tensor]] = []
        self._lost = self._due = 0

    def before_inspected_update(self) -> None:
        self._samples = []
        for param in self.run.updater.params:
            if param.grad is None or param.grad.is_sparse or param.dtype != self.run.weight_dtype:
                continue
            weight, gradient = next(plain_tensors(param)).detach(), next(plain_tensors(param.grad))
            if weight.shape == gradient.shape:
                self._samples.append((weight, _sample(weight), _sample(gradient) != 0))

    def after_inspected_update(self) -> None:
        for weight, before, due in self._samples:
            represents = weight.numel() / max(1, before.numel())
            self._due += round(int(due.sum()) * represents)
            self._lost += round(int((due & (_sample(weight) == before)).sum()) * represents)
        self._samples = []
        if self._due:
            self.run.recorder.figures["lost_update_share"] = self._lost / self._due


def _sample(tensor: Tensor) -> Tensor:
    """Evenly spaced values, on the CPU. An odd stride keeps them from lining up in a column."""
    return tensor.reshape(-1)[:: tensor.numel() // _SAMPLED_VALUES | 1].to("cpu", copy=True)
