"""LoRA and QLoRA, and the proof that the adapters trained and the base did not."""

from collections import Counter
from typing import Any

from optlab.errors import InvalidError
from optlab.nn import add_lora, cast_trainable, prepare_kbit
from optlab.nn.earlier_lora import (
    adopt_saved_adapters,
    freeze_head,
    had_frozen_head,
    had_other_adapters,
)
from optlab.nn.kbit import is_quantized
from optlab.nn.lora import task_heads
from optlab.nn.patterns import matches
from optlab.nn.surgery import Replacement
from optlab.schema.result import Evidence
from optlab.worker.meters.storage import dtype_name, plain_tensors
from optlab.worker.train.checkpoint_files import CheckpointFiles
from optlab.worker.train.footprint import count_parameters
from optlab.worker.treatments.base import Context, Treatment, in_words
from optlab.worker.treatments.swaps import LayerWatch, call_evidence, swapped


class LoRA(Treatment):
    trains_new_head = True

    def apply(self) -> None:
        run, model = self.run, self.run.model
        self.casts = self.options.pop("cast_frozen")
        if self.casts and run.autocast_dtype is None:
            raise InvalidError(
                f"{self.choice.label}: cast_frozen stores frozen weights in the autocast type, "
                "and this precision has none. Use bf16-mixed or fp16-mixed."
            )
        if self.casts or any(is_quantized(module) for module in model.modules()):
            # Our checkpointing needs no gradient on the inputs, which would cost backward work.
            prepare_kbit(model, input_grads=False)
        self.watch = LayerWatch(swapped(self, self._add_adapters))
        if self.casts and run.autocast_dtype:
            cast_trainable(model, run.autocast_dtype)
            run.weight_dtype = run.autocast_dtype

    def _add_adapters(self) -> Replacement:
        """The optimizer must match saved weights that have other adapters or a frozen head."""
        run, context = self.run, self.run.context
        report = add_lora(run.model, **self.options)
        if not (had_other_adapters(run.model) or had_frozen_head(run.model)):
            return report
        checkpoint = None
        if context.folder:
            files = CheckpointFiles(context.folder, context.trial.id, run.ranks, run.recorder.notes)
            checkpoint = files.read_latest()
        saved = checkpoint["model"] if checkpoint else run.initial_weights or {}
        if earlier := adopt_saved_adapters(run.model, saved):
            run.recorder.notes.append(
                "It loaded weights from an optlab that chose other layers for LoRA, and kept that "
                "choice."
            )
        if checkpoint and had_frozen_head(run.model):
            self.trains_new_head = checkpoint["treatments"]["adapter"].get("trains_new_head", False)
        if not self.trains_new_head:
            freeze_head(run.model)
            run.recorder.notes.append(
                "It resumed a checkpoint from an optlab that froze a classifier's new head under "
                "LoRA, and kept it frozen. Delete this trial's file and run again to train it."
            )
        return earlier or report

    def state_dict(self) -> dict[str, Any]:
        return {"trains_new_head": self.trains_new_head}

    def watch_dry_run(self) -> Context:
        return self.watch.watching()

    def evidence(self) -> list[Evidence]:
        found = [call_evidence(self, self.watch, "adapters")]
        if self.run.trains:
            found += [self._frozen_evidence(), self._movement_evidence()]
        return [*found, self._cast_evidence()] if self.casts else found

    def _frozen_evidence(self) -> Evidence:
        model, params = self.run.model, self.run.updater.params
        saved = [*self.options.get("modules_to_save", ()), *(f"^{x}" for x in task_heads(model))]
        allowed = {
            id(param)
            for name, param in model.named_parameters(remove_duplicate=False)
            if ".lora_" in name or matches(name.rpartition(".")[0], saved)
        }
        others = sum(id(param) not in allowed for param in params)
        share = count_parameters(params) / count_parameters(model.parameters())
        observed = f"{share:.2%} of the parameters in training, with {others} tensors of the base"
        return self.saw("a frozen base", observed, others == 0)

    def _movement_evidence(self) -> Evidence:
        """An adapter starts as a product with zero, and changes nothing while it stays one."""
        updater = self.run.updater
        held = dict(zip(map(id, updater.params), updater.trained_tensors(), strict=True))
        moved = [
            float(any(part.any() for part in plain_tensors(held.get(id(param)))))
            for name, param in self.run.model.named_parameters()
            if ".lora_B." in name or ".lora_embedding_A." in name
        ]
        count = int(sum(self.run.ranks.max(moved)))
        return self.saw(
            "adapters to move from their zero initialisation", f"{count} of {len(moved)}", count > 0
        )

    def _cast_evidence(self) -> Evidence:
        sizes: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
        for param in self.run.model.parameters():
            if param.is_floating_point():
                sizes[param.requires_grad][dtype_name(param.dtype)] += count_parameters([param])
        half = dtype_name(self.run.weight_dtype)
        return self.saw(
            f"trainable weights in float32 and frozen ones in {half}",
            f"{in_words(sizes[True])} and {in_words(sizes[False])}",
            set(sizes[True]) == {"float32"} and sizes[False][half] > 0,
        )
