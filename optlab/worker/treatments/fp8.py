"""FP8 linear layers under bf16 autocast, and the share of matmul work that ran in FP8."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from optlab.errors import UnavailableError
from optlab.nn import Replacement, convert_fp8
from optlab.nn.fp8 import is_te_module
from optlab.schema.result import Evidence
from optlab.worker.meters.storage import dtype_name, plain_tensors
from optlab.worker.train.placement import move_model
from optlab.worker.train.run import Run
from optlab.worker.treatments.base import Context
from optlab.worker.treatments.precision import Precision
from optlab.worker.treatments.swaps import LayerWatch, call_evidence, selection, swapped


class _MatmulCounter(LayerWatch):
    """Multiply-adds of a forward pass, on top of those that the run's own watch counts."""

    def __init__(self, layers: list[nn.Module], run: Run) -> None:
        super().__init__(layers)
        self.run = run
        self.fp8 = self.unseen = 0
        self.missed: set[nn.Module] = set()

    def share(self) -> float:
        return self.fp8 / max(1, self._counted() + self.unseen)

    def call_starts(self) -> None:
        self._before, self._in_fp8 = self._counted(), False

    def operator(self, name: str, args: tuple[Any, ...]) -> None:
        if self.inside is not None and name in ("mm", "_scaled_mm"):
            self._in_fp8 = all(map(_holds_fp8, args[:2]))
        elif name.startswith("_scaled_dot_product"):  # The fused kernels of attention.
            query, key, value = args[:3]
            pairs = query.shape[:-1].numel() * key.shape[-2]
            self.unseen += pairs * (query.shape[-1] + value.shape[-1])

    def call_ends(self, layer: Any, output: Any) -> None:
        # By the layer's sizes: Transformer Engine's kernels are not operators, and padding is not
        # work. Its layers record whether they last ran in FP8.
        work = output.numel() * layer.in_features
        self.unseen += work - (self._counted() - self._before)
        if layer.fp8 if is_te_module(layer) else self._in_fp8:
            self.fp8 += work
        else:
            self.missed.add(layer)

    def _counted(self) -> int:
        return self.run.matmuls.linear.total() + self.run.matmuls.batched.total()


def _holds_fp8(operand: Tensor) -> bool:
    return any(dtype_name(part.dtype).startswith("float8") for part in plain_tensors(operand))


class FP8(Precision):
    """The fixed option `backend` names the library."""

    def apply(self) -> None:
        super().apply()
        run = self.run
        if self.options["backend"] == "te":  # whose layers are made where the weights are
            move_model(run)
        else:
            self.options.setdefault("emulate", run.device.type != "cuda")
        layers = swapped(self, self._convert)
        self.work, self._first = _MatmulCounter(layers, run), layers[0]
        if self.options["backend"] == "ao":
            run.recorder.emulated |= self._first.config.emulate
        if self.options["recipe"] == "rowwise_with_gw_hp" and run.trains:
            run.recorder.notes.append("Its weight gradients are computed in bf16, not in FP8.")

    def _convert(self) -> Replacement:
        chosen = selection(self)
        options = {key: value for key, value in self.options.items() if key != "autocast"}
        try:
            return convert_fp8(self.run.model, **chosen, **options)
        except NotImplementedError as error:
            raise UnavailableError(str(error)) from error

    def watch_dry_run(self) -> Context:
        self.work = _MatmulCounter(self.work.layers, self.run)  # The dry run may start again.
        return self.work.watching()

    def forward_context(self) -> Context:
        return self._both(super().forward_context(), self._first.fp8_context())

    @staticmethod
    @contextmanager
    def _both(autocast: Context, fp8: Context) -> Iterator[None]:
        with autocast or nullcontext(), fp8 or nullcontext():
            yield

    def evidence(self) -> list[Evidence]:
        work = self.work
        share = self.run.recorder.figures["fp8_matmul_share"] = work.share()
        if 0 < share < 0.5:
            self.run.recorder.notes.append(f"Only {share:.0%} of its matmul work is in FP8.")
        observed = f"{share:.1%} of the forward pass's matmul work in FP8"
        if work.missed:
            observed += f", and {len(work.missed)} converted layers outside it"
        return [
            self.weight_evidence(),
            call_evidence(self, work, "FP8 layers"),
            self.saw("FP8 matmuls", observed, share > 0 and not work.missed),
        ]
