"""`train.eval_samples: auto`: one number of validation samples for all the cells of a group."""

import math
from collections import defaultdict
from collections.abc import Callable

from optlab.schema.settings import FEWEST_EVAL_SAMPLES, FORWARD_SHARE
from optlab.schema.trial import Cell

_SHARE_OF_TRAINING = 0.25
_NOMINAL_FLOPS = {"cpu": 5e10}
_NOMINAL_ACCELERATOR_FLOPS = 2e13
_NOMINAL_STEPS_PER_SECOND = 100
"""A budget of seconds is read at these fixed speeds, so that no timing decides the samples."""


def with_eval_samples(
    cells: list[Cell], steps: Callable[[Cell], int] = lambda cell: cell.train.steps
) -> list[Cell]:
    """The cells with a number in place of `auto`, which is then part of their ids.

    It is the largest power of two with which evaluation is at most a quarter of training's work
    in every cell of the group. The rounding lets small changes to a suite keep its samples.
    """
    most: dict[str, float] = defaultdict(lambda: math.inf)
    automatic = [cell.train.eval_samples == "auto" for cell in cells]
    for cell in (cell for cell, auto in zip(cells, automatic, strict=True) if auto):
        work = _SHARE_OF_TRAINING * steps(cell) * cell.samples_per_step
        each = work / FORWARD_SHARE / cell.train.evaluations(steps(cell))
        most[cell.group] = min(most[cell.group], max(each, FEWEST_EVAL_SAMPLES))
    return [
        cell.with_train(eval_samples=2 ** int(math.log2(most[cell.group]))) if auto else cell
        for cell, auto in zip(cells, automatic, strict=True)
    ]


def nominal_steps(cell: Cell, flops_per_sample: float) -> int:
    """The steps of a budget of seconds on a nominal device, and 0 under another budget."""
    flops = _NOMINAL_FLOPS.get(cell.device, _NOMINAL_ACCELERATOR_FLOPS) * cell.ranks
    rate = flops / max(flops_per_sample * cell.samples_per_step, 1)
    return math.ceil((cell.train.seconds or 0) * min(rate, _NOMINAL_STEPS_PER_SECOND))
