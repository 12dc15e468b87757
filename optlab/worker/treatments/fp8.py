"""FP8 and int8 linear layers under bf16 autocast, and the share of matmul work in 8 bits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from optlab.errors import UnavailableError
from optlab.nn import Replacement, convert_fp8, convert_int8_matmuls
from optlab.nn.fp8 import has_mxfp8_kernels, is_te_module
from optlab.schema.result import Evidence
from optlab.worker.meters.storage import dtype_name, plain_tensors
from optlab.worker.train.run import Run
from optlab.worker.treatments.base import Context
from optlab.worker.treatments.precision import Precision
from optlab.worker.treatments.swaps import LayerWatch, call_evidence, selection, swapped


class _MatmulCounter(LayerWatch):
    """Multiply-adds of a forward pass, on top of those that the run's own watch counts."""

    def __init__(self, layers: list[nn.Module], run: Run, dtype: str) -> None:
        super().__init__(layers)
        self.run, self.dtype = run, dtype
        self.narrow = self.unseen = 0
        self.missed: set[nn.Module] = set()

    def share(self) -> float:
        return self.narrow / max(1, self._counted() + self.unseen)

    def call_starts(self) -> None:
        self._before, self._is_narrow = self._counted(), False

    def operator(self, name: str, args: tuple[Any, ...]) -> None:
        if self.inside is not None and name in ("mm", "_scaled_mm", "_int_mm", "scaled_int8_mm"):
            self._is_narrow = all(map(self._holds_dtype, args[:2]))
        elif name.startswith("_scaled_dot_product"):  # The fused kernels of attention.
            query, key, value = args[:3]
            pairs = query.shape[:-1].numel() * key.shape[-2]
            self.unseen += pairs * (query.shape[-1] + value.shape[-1])

    def call_ends(self, layer: Any, output: Any) -> None:
        # By the layer's sizes: Transformer Engine's kernels are not operators, and padding is not
        # work. Its layers record whether they last ran in FP8.
        work = output.numel() * layer.in_features
        self.unseen += work - (self._counted() - self._before)
        if layer.fp8 if is_te_module(layer) else self._is_narrow:
            self.narrow += work
        else:
            self.missed.add(layer)

    def _counted(self) -> int:
        return self.run.matmuls.linear.total() + self.run.matmuls.batched.total()

    def _holds_dtype(self, operand: Tensor) -> bool:
        return any(dtype_name(x.dtype).startswith(self.dtype) for x in plain_tensors(operand))


class _EightBitMatmuls(Precision):
    form: str
    dtype: str
    """How the names of its operands' dtypes begin."""

    def swap_layers(self, convert: Callable[..., Replacement]) -> Any:
        """Returns the first of the new layers."""

        def swap() -> Replacement:
            chosen = selection(self)
            options = {key: value for key, value in self.options.items() if key != "autocast"}
            try:
                return convert(self.run.model, **chosen, **options)
            except NotImplementedError as error:
                raise UnavailableError(str(error)) from error

        layers = swapped(self, swap)
        self.work = _MatmulCounter(layers, self.run, self.dtype)
        return layers[0]

    def note_bf16_gradients(self, of: str) -> None:
        if self.run.trains:
            note = f"Its {of} gradients are computed in bf16, not in {self.form}."
            self.run.recorder.notes.append(note)

    def watch_dry_run(self) -> Context:
        # The dry run may start again.
        self.work = _MatmulCounter(self.work.layers, self.run, self.dtype)
        return self.work.watching()

    def evidence(self) -> list[Evidence]:
        work, form = self.work, self.form
        share = self.run.recorder.figures[f"{form.lower()}_matmul_share"] = work.share()
        if 0 < share < 0.5:
            self.run.recorder.notes.append(f"Only {share:.0%} of its matmul work is in {form}.")
        observed = f"{share:.1%} of the forward pass's matmul work in {form}"
        if work.missed:
            observed += f", and {len(work.missed)} converted layers outside it"
        return [
            self.weight_evidence(),
            call_evidence(self, work, f"{form} layers"),
            self.saw(f"{form} matmuls", observed, share > 0 and not work.missed),
        ]


class Int8Matmuls(_EightBitMatmuls):
    form = dtype = "int8"

    def apply(self) -> None:
        super().apply()
        self.swap_layers(convert_int8_matmuls)
        self.run.recorder.emulated |= self.run.device.type != "cuda"  # torchao's kernel is Triton's
        for name in ("input", "weight"):
            if not self.options[f"grad_{name}"]:
                self.note_bf16_gradients(name)


class FP8(_EightBitMatmuls):
    """The fixed option `backend` names the library."""

    form, dtype = "FP8", "float8"

    def apply(self) -> None:
        super().apply()
        run, options = self.run, self.options
        if options["backend"] == "ao":
            mxfp8 = options["recipe"] == "mxfp8"
            native = has_mxfp8_kernels(run.device) if mxfp8 else run.device.type == "cuda"
            options.setdefault("emulate", not native)
        self._first = self.swap_layers(convert_fp8)
        if options["backend"] == "ao":
            run.recorder.emulated |= self._first.emulated
        if options["recipe"] == "rowwise_with_gw_hp" or options.get("wgrad_with_hp"):
            self.note_bf16_gradients("weight")

    def forward_context(self) -> Context:
        return self._both(super().forward_context(), self._first.fp8_context())

    @staticmethod
    @contextmanager
    def _both(autocast: Context, fp8: Context) -> Iterator[None]:
        with autocast or nullcontext(), fp8 or nullcontext():
            yield
