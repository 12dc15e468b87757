"""Loss and metrics on the held-out data."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from optlab.errors import InvalidError
from optlab.worker.train.dry_run import preserving_state
from optlab.worker.train.dtypes import choose_casts
from optlab.worker.train.run import Run


def evaluate(run: Run, between_batches: Callable[[], None] = lambda: None) -> dict[str, float]:
    """Means over the validation set, under `loss` and each metric's name.

    It does not affect training. Every rank evaluates the whole set, so sharded models stay in step.
    """
    workload = run.workload
    wide = torch.float32 if run.device.type == "mps" else torch.float64
    sums: defaultdict[str, Tensor] = defaultdict(
        lambda: torch.zeros((), dtype=wide, device=run.device)
    )
    counts: Counter[str] = Counter()
    with preserving_state(run), run.eagerly(), torch.no_grad(), run.entering("evaluation_context"):
        run.model.eval()
        for batch in run.feed.validation():
            between_batches()
            if not batch.count:
                continue
            if not counts:
                choose_casts(run, batch.data)
            data = run.place(batch.data)
            with run.entering("forward_context"):
                values = {"loss": run.objective(data)}
            if workload.metrics:
                with run.entering("forward_context"):
                    values = {**run.objective(data, workload.metrics), **values}
            for name, value in values.items():
                mean = torch.as_tensor(value, dtype=wide, device=run.device).reshape(())
                sums[name] += mean * batch.count
                counts[name] += batch.count
    if not counts:
        raise InvalidError("Workload.val has nothing to evaluate")
    means = {name: float(total) / counts[name] for name, total in sums.items()}
    if workload.perplexity:
        means["perplexity"] = math.exp(means["loss"]) if means["loss"] < 700 else math.inf
    return means
