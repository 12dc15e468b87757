"""Loss and metrics on the held-out data."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sized

import torch
from torch import Tensor

from optlab.catalog.traits import Trait
from optlab.errors import InvalidError
from optlab.schema.settings import FEWEST_EVAL_SAMPLES, FORWARD_SHARE
from optlab.worker.process.outcome import is_out_of_memory
from optlab.worker.train.dry_run import preserving_state, release_failed_pass
from optlab.worker.train.dtypes import choose_casts
from optlab.worker.train.run import Run

_SMALLER_BATCHES = "Evaluation ran out of memory, and went on in smaller batches."


def warn_of_long_evaluation(run: Run, seen: int = 0) -> None:
    """Say so if evaluation will be more work than training. A stream has `seen` samples so far."""
    train, val = run.cell.train, run.workload.val
    if run.context.trial.is_preliminary and train.eval_every == 0:
        return  # a search's short trials say nothing of the suite's own
    samples = len(val) if isinstance(val, Sized) else seen
    samples = min(samples, train.eval_limit or samples)
    trained = train.steps * train.batch_size * train.accumulation
    times = train.evaluations(train.steps)
    if samples > FEWEST_EVAL_SAMPLES and times * samples * FORWARD_SHARE > trained:
        amount = f"{samples:,}" if isinstance(val, Sized) else f"{samples:,} or more"
        run.context.warn(
            f"Evaluating {run.cell.workload.label} will take longer than training it: a trial "
            f"evaluates {amount} samples {times} times, and trains on {trained:,}. "
            f"Set train.eval_samples to {'a smaller number' if train.eval_limit else 'auto'}."
        )


def evaluate(run: Run, between_batches: Callable[[], None] = lambda: None) -> dict[str, float]:
    """Means over the validation set, under `loss` and each metric's name.

    It does not affect training. Every rank evaluates the whole set, so sharded models stay in step.
    """
    while True:
        try:
            return _means(run, between_batches)
        except Exception as error:
            # A compiled or chunked loss may need less memory than this eager pass. A rank that
            # gathers its weights cannot start again alone.
            alone = not run.has(Trait.SHARDS_WEIGHTS)
            if not (is_out_of_memory(error) and alone and run.feed.halve_validation_batches()):
                raise
        release_failed_pass(run)
        if _SMALLER_BATCHES not in run.recorder.notes:
            run.recorder.notes.append(_SMALLER_BATCHES)


def _means(run: Run, between_batches: Callable[[], None]) -> dict[str, float]:
    workload, train = run.workload, run.cell.train
    wide = torch.float64 if run.device.type in ("cpu", "cuda") else torch.float32  # MPS has none
    sums: defaultdict[str, Tensor] = defaultdict(
        lambda: torch.zeros((), dtype=wide, device=run.device)
    )
    counts: Counter[str] = Counter()
    with preserving_state(run), run.eagerly(), torch.no_grad(), run.entering("evaluation_context"):
        run.model.eval()
        for done, batch in enumerate(run.feed.validation()):
            if done.bit_count() == 1 and not isinstance(workload.val, Sized):
                warn_of_long_evaluation(run, done * (train.eval_batch_size or train.batch_size))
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
