"""Watching which operators run inside chosen layers."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from optlab.schema.result import Evidence
from optlab.worker.treatments.base import Treatment


class LayerWatch(TorchDispatchMode):
    """Notes which of the layers a forward pass calls. Subclasses look at their operators."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.layers = list(layers)
        self.called: set[nn.Module] = set()
        self.inside: nn.Module | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(layer.register_forward_pre_hook(self._enters))
                stack.enter_context(layer.register_forward_hook(self._leaves))
            with self:
                yield

    def operator(self, name: str, args: tuple[Any, ...]) -> None:
        """An operator is about to run; `inside` is the layer that calls it, if any."""

    def call_starts(self) -> None:
        """A layer is about to run."""

    def call_ends(self, layer: Any, output: Any) -> None:
        """It has run."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _in_backward():
            self.operator(func.overloadpacket.__name__, args)
        return func(*args, **(kwargs or {}))

    def _enters(self, layer: nn.Module, args: Any) -> None:
        if not _in_backward():
            self.inside = layer
            self.called.add(layer)
            self.call_starts()

    def _leaves(self, layer: nn.Module, args: Any, output: Any) -> None:
        if self.inside is layer:
            self.inside = None
            self.call_ends(layer, output)


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def call_evidence(treatment: Treatment, watch: LayerWatch, what: str) -> Evidence:
    called, total = len(watch.called), len(watch.layers)
    if 0 < called < total:
        note = f"{total - called} of {total} {what} were not called on the first batch."
        treatment.run.recorder.notes.append(note)
    return treatment.saw(f"the model to call its {what}", f"{called} of {total} called", called > 0)
