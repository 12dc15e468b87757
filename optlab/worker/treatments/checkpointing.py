"""Activation checkpointing, verified by the bytes saved for backward with and without it."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from optlab.nn import checkpoint_blocks
from optlab.nn.fp8 import is_te_module
from optlab.schema.result import Evidence
from optlab.worker.meters.storage import plain_tensors, weights_of
from optlab.worker.train.dry_run import forward_pass, without_backward
from optlab.worker.treatments.base import Context, Treatment
from optlab.worker.treatments.swaps import LayerWatch, refusals


class Recompute(Treatment):
    def apply(self) -> None:
        run = self.run
        without_backward(run, self._count_plain)
        with refusals(self):
            if run.workload.blocks and "blocks" not in self.options:
                self.options["blocks"] = self._workload_patterns()
            run.recorder.details["checkpointing"] = checkpoint_blocks(run.model, **self.options)

    def _count_plain(self, batch: Any) -> None:
        with self._counting(keep=False) as self.plain:
            forward_pass(self.run, batch)

    def _workload_patterns(self) -> list[str]:
        names = {module: name for name, module in self.run.model.named_modules() if name}
        blocks = self.run.workload.blocks or ()
        if lost := [block for block in blocks if block not in names]:
            raise ValueError(
                f"Workload.blocks holds a {type(lost[0]).__name__} that is not inside the model, "
                "or that a swap of layers replaced. Name the modules with `blocks`."
            )
        return [f"^{glob.escape(names[block])}" for block in blocks]

    def watch_dry_run(self) -> Context:
        return self._dry_run()

    def evidence(self) -> list[Evidence]:
        plain, kept = sum(self.plain.values()), sum(self.checkpointed.values())
        self.run.recorder.figures["saved_activation_share"] = kept / plain if plain else 1.0
        observed = f"{kept:,} bytes, against {plain:,} without it"
        return [self.saw("fewer bytes saved for backward", observed, kept < plain)]

    @contextmanager
    def _dry_run(self) -> Iterator[None]:
        # Transformer Engine queues each forward pass's scales for its recomputation. A pass with no
        # backward would leave every later recomputation one step behind.
        must_finish = any(map(is_te_module, self.run.model.modules()))
        outputs: list[Tensor] = []
        hook = self.run.objective.register_forward_hook(lambda *call: outputs.append(call[-1]))
        with hook, self._counting(keep=must_finish) as self.checkpointed:
            yield
        if must_finish and outputs[0].requires_grad:
            outputs[0].sum().backward()
            self.run.model.zero_grad(set_to_none=True)

    @contextmanager
    def _counting(self, *, keep: bool) -> Iterator[dict[StorageWeakRef, int]]:
        """Sizes of the storages that autograd saves, without the weights.

        Unless `keep`, they are freed at once, so a model that only fits when checkpointed can still
        be counted without it.
        """
        weights = {_storage(each) for each in plain_tensors(weights_of(self.run.model))}
        sizes: dict[StorageWeakRef, int] = {}

        def pack(tensor: Tensor) -> Tensor | None:
            # A block that was fetched for this pass has its weights in new storages.
            is_weight = any(isinstance(each, nn.Parameter) for each in (tensor, tensor._base))
            for part in () if is_weight else plain_tensors(tensor):
                if part.layout == torch.strided and (key := _storage(part)) not in weights:
                    sizes[key] = part.untyped_storage().nbytes()
            return tensor.detach() if keep else None

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            yield sizes


class _HostCopies(LayerWatch):
    def __init__(self) -> None:
        super().__init__(())
        self.bytes = 0

    def operator(self, name: str, args: tuple[Any, ...]) -> None:
        if name == "copy_" and leaves_device(*args[:2]):
            self.bytes += args[0].nbytes


def leaves_device(target: Tensor, source: Tensor) -> bool:
    return target.is_cpu and not source.is_cpu and target.is_pinned()


class Offload(Recompute):
    @contextmanager
    def _dry_run(self) -> Iterator[None]:
        self.copies = _HostCopies()
        with super()._dry_run(), self.copies:
            yield

    def evidence(self) -> list[Evidence]:
        moved = self.run.recorder.figures["offloaded_bytes"] = self.copies.bytes
        claim = "saved inputs to go to pinned host memory"
        return [*super().evidence(), self.saw(claim, f"{moved:,} bytes copied there", moved > 0)]


def _storage(tensor: Tensor) -> StorageWeakRef:
    # Not its address, which the next tensor may reuse once this one is freed.
    return StorageWeakRef(tensor.untyped_storage())
