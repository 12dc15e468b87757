"""Loss and metrics on the held-out data."""

import math
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from optlab.errors import InvalidError
from optlab.worker.train.batches import validation_batches
from optlab.worker.train.dry_run import preserving_state
from optlab.worker.train.run import Run


def evaluate(run: Run, between_batches: Callable[[], None] = lambda: None) -> dict[str, float]:
    """Means over the validation set, under `loss` and each metric's name.

    Training goes on exactly as if it had not happened. Every rank evaluates the whole set, so
    sharded models stay in step.
    """
    workload = run.workload
    sums: defaultdict[str, list[Tensor]] = defaultdict(list)
    counts = []
    with preserving_state(run), run.eagerly(), torch.no_grad(), run.entering("evaluation_context"):
        run.model.eval()
        for batch in validation_batches(workload, run.cell.train):
            between_batches()
            if not batch.count:
                continue
            data = run.place(batch.data)
            with run.entering("forward_context"):
                values = {"loss": run.objective(data)}
            if workload.metrics:
                with run.entering("forward_context"):
                    values = {**run.objective(data, workload.metrics), **values}
            counts.append(batch.count)
            for name, value in values.items():
                sums[name].append(torch.as_tensor(value).float().reshape(()))
        run.model.train()
    if not counts:
        raise InvalidError("Workload.val has nothing to evaluate")
    weights = torch.tensor(counts, dtype=torch.float64) / sum(counts)
    means = {name: float(torch.stack(sums[name]).cpu().double() @ weights) for name in sums}
    if workload.perplexity:
        means["perplexity"] = math.exp(means["loss"]) if means["loss"] < 700 else math.inf
    return means
