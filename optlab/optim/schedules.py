"""The learning-rate schedules of suites, as a factor that `LambdaLR` takes too."""

import math


def is_schedule_free(optimizer: object) -> bool:
    """Whether an optimizer averages its weights in place of a schedule, also inside our wrappers.

    Such an optimizer has `train` and `eval`, which switch between the two sets of weights.
    """
    if inner := getattr(optimizer, "inner_optimizers", None):
        return any(map(is_schedule_free, inner()))
    return all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))


def lr_factor(
    update: int,
    name: str,
    steps: int,
    warmup: float = 0,
    min_ratio: float = 0.0,
    decay: float = 0.2,
    from_zero: bool = False,
) -> float:
    """The share of the peak lr for an update, counted from 0, in a run of `steps` updates.

    Warm-up is linear, and its last update has the peak. A `warmup` below 1 is a share of the steps.
    With `from_zero` it runs one update later, from an lr of zero, as in Hugging Face's Trainer.
    `linear` and `cosine` then fall towards `min_ratio`; `wsd` holds the peak, and falls linearly
    over the last `decay` of the run.
    """
    if name not in ("constant", "linear", "cosine", "wsd"):
        raise ValueError(f"name must be constant, linear, cosine or wsd, not {name!r}")
    warmup = round(warmup * steps if warmup < 1 else warmup)
    if update < warmup:
        return (update if from_zero else update + 1) / warmup
    start = max(warmup, steps - round(decay * steps)) if name == "wsd" else warmup
    if name == "constant" or update < start:
        return 1.0
    done = min(1.0, (update - start) / max(1, steps - start))
    left = (1 + math.cos(math.pi * done)) / 2 if name == "cosine" else 1 - done
    return min_ratio + (1 - min_ratio) * left
