"""Chunked cross-entropy, and the evidence that no softmax took all the tokens."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from optlab.nn.deferred_logits import chunk_loss
from optlab.schema.result import Evidence
from optlab.worker.treatments.base import Context, Treatment


class _Softmaxes(TorchDispatchMode):
    """The number of logits in each log-softmax, which is the first step of a cross-entropy."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ == "_log_softmax":
            self.sizes.append(args[0].numel())
        return func(*args, **(kwargs or {}))


class Chunked(Treatment):
    def apply(self) -> None:
        run = self.run
        run.objective.function = chunk_loss(run.model, run.objective.function, **self.options)

    def watch_dry_run(self) -> Context:
        self._softmaxes = _Softmaxes()
        return self._softmaxes

    def evidence(self) -> list[Evidence]:
        sizes = self._softmaxes.sizes
        largest, total = max(sizes, default=0), sum(sizes)
        self.run.recorder.figures["held_logit_share"] = largest / total if total else 1.0
        observed = f"at most {largest:,} of {total:,}"
        return [self.saw("only a part of the logits at a time", observed, largest < total)]
