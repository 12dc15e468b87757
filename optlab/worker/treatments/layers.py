"""Replacing layers, and verifying the operands of their matmuls and their optimizer state."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optlab.catalog.traits import Trait
from optlab.errors import InvalidError
from optlab.nn import replace_embedding, replace_linear, set_qat_step
from optlab.nn.patterns import checked_patterns
from optlab.schema.result import Evidence
from optlab.worker.meters.storage import dtype_name
from optlab.worker.train.footprint import count_parameters
from optlab.worker.treatments.base import Context, Treatment, in_words
from optlab.worker.treatments.swaps import LayerWatch, call_evidence, refusals, selection, swapped

_SAMPLED_ROWS = 64
_ON_GRID = 0.15
"""Unrounded values lie 0.25 steps from a grid on average; bf16 moves 8-bit codes by under 0.1."""


class _Operands(LayerWatch):
    """The operators that each layer calls, and a measure of the operands of its matmuls."""

    def __init__(self, layers: list[nn.Module], measure: Callable[[Tensor, Tensor], Any]) -> None:
        super().__init__(layers)
        self.measure = measure
        self.operators: dict[nn.Module, set[str]] = defaultdict(set)
        self.measured: dict[nn.Module, Any] = {}

    def operator(self, name: str, args: tuple[Any, ...]) -> None:
        if self.inside is None:
            return
        self.operators[self.inside].add(name)
        if name in ("mm", "addmm", "bmm"):
            x, weight = (each[0] if name == "bmm" else each for each in args[-2:])
            weight = weight.t()
        elif name == "linear":  # which is one kernel on MPS
            x, weight = args[0].reshape(-1, args[0].shape[-1]), args[1]
        else:
            return
        self.measured[self.inside] = self.measure(x[:_SAMPLED_ROWS], weight[:_SAMPLED_ROWS])


class LinearSwap(Treatment):
    def apply(self) -> None:
        run, kind = self.run, self.choice.name
        chosen = selection(self)
        if Trait.PACKS_WEIGHTS in self.choice.traits:
            chosen["device"] = run.device
        if self.freezes():  # A weight that is to train in full must stay unquantized.
            saved = run.cell.choices["adapter"].options.get("modules_to_save")
            with refusals(self):
                chosen["exclude"] += checked_patterns(run.model, "modules_to_save", saved)
        self.layers = swapped(
            self, lambda: replace_linear(run.model, kind, **chosen, **self.options)
        )
        self.watch = _Operands(self.layers, self.measure)
        weights = {id(layer.weight): layer.weight for layer in self.layers}.values()
        values = count_parameters(weights)
        self.bits = 8 * sum(weight.nbytes for weight in weights) / values
        share = values / count_parameters(run.model.parameters())
        run.recorder.figures["quantized_weight_share"] = share

    def freezes(self) -> bool:
        return False

    def measure(self, x: Tensor, weight: Tensor) -> Any:
        """What to keep of a matmul's operands: some tokens, and some rows of the weight."""
        return None

    def watch_dry_run(self) -> Context:
        return self.watch.watching()

    def evidence(self) -> list[Evidence]:
        found = call_evidence(self, self.watch, f"{self.choice.name} layers")
        return [found, *self.kind_evidence()] if found.holds else [found]

    def kind_evidence(self) -> list[Evidence]:
        return []

    def kernel_evidence(self, word: str) -> Evidence:
        called = self.watch.called
        count = sum(any(word in name for name in self.watch.operators[layer]) for layer in called)
        observed = f"{count} of {len(called)} layers calling them"
        return self.saw(f"bitsandbytes' {word} operators", observed, count == len(called))

    def storage_evidence(self, bits: int) -> Evidence:
        observed = f"{self.bits:.3g} bits per value, without scales"
        return self.saw(f"weights stored in {bits} bits", observed, self.bits < bits + 0.5)


class Int8(LinearSwap):
    def apply(self) -> None:
        run = self.run
        if run.has(Trait.ADAPTER) or not run.trains:
            self.options.setdefault("trainable", False)
        super().apply()
        # Without CUDA, training decodes the weights and multiplies in floating point.
        self.decodes = run.trains and run.device.type != "cuda"
        run.recorder.emulated |= self.decodes
        if run.has(Trait.RECOMPUTES) and not self.freezes():
            note = "Trainable int8 layers hold on to their inputs, which checkpointing cannot free."
            run.recorder.notes.append(note)

    def freezes(self) -> bool:
        return self.options.get("trainable") is False

    def kind_evidence(self) -> list[Evidence]:
        found = [self.storage_evidence(8)] if self.freezes() else []
        # Decoding a frozen weight takes none of the library's operators.
        if not (self.decodes and any(layer.weight.dtype == torch.int8 for layer in self.layers)):
            found.append(self.kernel_evidence("int8"))
        return found


class NF4(LinearSwap):
    def freezes(self) -> bool:
        return True

    def kind_evidence(self) -> list[Evidence]:
        return [self.storage_evidence(4), self.kernel_evidence("4bit")]


class BitNet(LinearSwap):
    def measure(self, x: Tensor, weight: Tensor) -> tuple[int, float]:
        return weight.unique().numel(), _off_grid(x, 8)

    def kind_evidence(self) -> list[Evidence]:
        measured = list(self.watch.measured.values())
        most = max((count for count, _ in measured), default=0)
        observed = f"up to {most} distinct values in a weight"
        return [
            self.saw("ternary weights in the matmuls", observed, 0 < most <= 3),
            _grid_evidence(self, "activations", 8, [distance for _, distance in measured]),
        ]


class FakeQuantized(LinearSwap):
    def apply(self) -> None:
        self.start, steps = self.options["start_step"], self.run.cell.train.steps
        if self.run.trains and self.start >= steps:
            raise InvalidError(
                f"{self.choice.label}: start_step is {self.start} and the run ends after {steps} "
                "steps, so nothing would be quantized. Lower it."
            )
        self.activation_bits = self.options.get("activation_bits", self.options["bits"])
        self.options["group_size"] = self.options["group_size"] or None
        super().apply()
        set_qat_step(self.run.model, self.start)  # The dry run watches the started layers.

    def ready(self) -> None:
        if self.run.trains:
            set_qat_step(self.run.model, 0)

    def before_step(self, step: int) -> None:
        if step == self.start > 0:
            set_qat_step(self.run.model, step)

    def state_dict(self) -> dict[str, Any]:
        return {"started": not self.start or bool(self.layers[0].started)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_qat_step(self.run.model, self.start if state["started"] else 0)

    def measure(self, x: Tensor, weight: Tensor) -> tuple[float, float]:
        return (
            _off_grid(weight, self.options["bits"], self.options["group_size"]),
            _off_grid(x, self.activation_bits) if self.activation_bits else 0.0,
        )

    def kind_evidence(self) -> list[Evidence]:
        measured = self.watch.measured.values()
        found = [_grid_evidence(self, "weights", self.options["bits"], [w for w, _ in measured])]
        if bits := self.activation_bits:
            found.append(_grid_evidence(self, "activations", bits, [x for _, x in measured]))
        if self.start:
            started = sum(bool(layer.started) for layer in self.layers)
            observed = f"{started} of {len(self.layers)} layers quantizing at the end"
            claim = f"quantization from step {self.start}"
            found.append(self.saw(claim, observed, started == len(self.layers)))
        return found


class BnbEmbedding(Treatment):
    def apply(self) -> None:
        model, kind = self.run.model, self.choice.name
        self.layers = swapped(self, lambda: replace_embedding(model, kind, **self.options))
        self.watch = LayerWatch(self.layers)

    def watch_dry_run(self) -> Context:
        return self.watch.watching()

    def evidence(self) -> list[Evidence]:
        sizes: Counter[str] = Counter()
        for optimizer in self.run.updater.optimizers():
            smallest = getattr(getattr(optimizer, "args", None), "min_8bit_size", None)
            for weight in {layer.weight for layer in self.layers}:
                moment = optimizer.state.get(weight, {}).get("state1")
                # A smaller tensor has 32-bit state anyway, which proves nothing.
                if smallest is not None and moment is not None and weight.numel() >= smallest:
                    sizes[dtype_name(moment.dtype)] += moment.numel()
        observed = (
            f"state that is {in_words(sizes)}"
            if sizes
            else "no trained embedding as large as the optimizer's min_8bit_size"
        )
        claim = "32-bit state for embeddings that would have had 8"
        return [
            call_evidence(self, self.watch, "embeddings"),
            self.saw(claim, observed, set(sizes) == {"float32"}),
        ]


def _off_grid(rows: Tensor, bits: int, group_size: int | None = None) -> float:
    """The mean distance, in steps, of the values that are not zero from a symmetric grid."""
    size = min(group_size or rows.shape[1], rows.shape[1])
    groups = F.pad(rows.float(), (0, -rows.shape[1] % size)).unflatten(1, (-1, size))
    codes = groups / groups.abs().amax(-1, keepdim=True) * (2 ** (bits - 1) - 1)
    codes = codes[torch.isfinite(codes) & (codes != 0)]
    return float((codes - codes.round()).abs().mean()) if codes.numel() else 0.0


def _grid_evidence(treatment: Treatment, what: str, bits: int, distances: list[float]) -> Evidence:
    claim = f"{what} on a grid of {bits} bits in the matmuls"
    if not distances:
        return treatment.saw(claim, "no matmul", False)
    mean = statistics.fmean(distances)
    return treatment.saw(claim, f"a mean distance of {mean:.2f} steps", mean < _ON_GRID)
