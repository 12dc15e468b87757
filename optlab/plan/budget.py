"""Turning a budget of epochs or seconds into each cell's steps.

Short stored trials measure what the steps depend on. After that a cell is an ordinary one, whose
trials are identified by their steps, so a repeated run trains nothing.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import median
from typing import Any

from optlab.catalog.host import Host
from optlab.catalog.traits import Trait
from optlab.errors import InputError
from optlab.plan.cells import with_samples
from optlab.plan.eval_samples import nominal_steps, with_eval_samples
from optlab.plan.rules import judge
from optlab.schema.result import Result, compile_seconds
from optlab.schema.settings import Schedule, Train
from optlab.schema.trial import Cell, Choice, Trial

_GRID = (
    *(100, 112, 125, 140, 160, 180, 200, 224, 250, 280),
    *(315, 355, 400, 450, 500, 560, 630, 710, 800, 900),
)
"""Times any power of ten. Neighbours are about 12% apart, so rounding costs at most 7%."""
_CALIBRATION_SHARE = 0.1
_ROUNDS = 3
"""A calibration is split into this many trials, so that one temporary slowdown does not decide."""
_SHORTEST, _LONGEST = 0.25, 16.0
"""The seconds for which one of them times steps."""
_CALIBRATION_STEPS = 100_000
"""More than any calibration needs."""
_WARMUP_STEPS = 5_000
"""So long that a poor lr does not diverge."""
_SAME_SPEED = ("lr", "lr_scale", "weight_decay")
"""Options whose size does not change a step's time, so that a sweep shares one calibration."""
_ANY_SIZE = 1e-3


def measurements(cells: list[Cell], host: Host) -> dict[str, list[Trial]]:
    """By cell id, the trials whose results give the cell its steps. Cells may share them."""
    make = {"seconds": _calibrations, "epochs": _count}
    return {
        cell.id: make[cell.train.budget](cell)
        for cell in cells
        if cell.train.budget in make and judge(cell, host).status == "runnable"
    }


def with_steps(
    cells: list[Cell], results: dict[str, list[Result]], tuning: Iterable[Result] = ()
) -> list[Cell]:
    """The cells with their steps, from the results of `measurements` by cell id.

    `tuning` has the trials that tuned them. Each is another timing of the cells of its speed.
    A cell whose calibration failed takes the fewest steps of any, so that its own trials fail too
    and give the reason. If they do not, the report says that it missed the budget.
    """
    timed = defaultdict(list)
    for result in tuning:
        if result.status == "ok" and result.trial.cell.train.seconds:
            timed[_calibrations(result.trial.cell)[0].id].append(result)
    steps = {
        cell.id: _steps(cell, [*found, *timed[found[0].trial.id]])
        for cell in cells
        if (found := results.get(cell.id))
    }
    fewest = min(filter(None, steps.values()), default=None)
    flops: dict[str, float] = {}  # by group, of its first cell that was calibrated
    for cell in cells:
        for result in results.get(cell.id, ()):
            if each := result.figures.get("flops_per_sample"):
                flops.setdefault(cell.group, each)
    return with_eval_samples(
        [cell.with_train(steps=steps.get(cell.id) or fewest or cell.train.steps) for cell in cells],
        lambda cell: nominal_steps(cell, flops.get(cell.group, 0)) or cell.train.steps,
    )


def on_grid(steps: float) -> int:
    """The nearest number of steps on a coarse grid, so that noise seldom changes it."""
    steps = max(steps, 1.0)
    scale = 10.0 ** (math.floor(math.log10(steps)) - 2)
    near = {max(1, round(point * scale)) for point in (*_GRID, 1000)}
    return min(near, key=lambda point: abs(math.log(point / steps)))


def _steps(cell: Cell, results: list[Result]) -> int | None:
    train, result = cell.train, results[0]
    if train.epochs:
        if not (samples := result.figures.get("samples_per_epoch")):
            cause = result.reason or "its training data is empty"
            raise InputError(f"train.epochs: cannot count {cell.workload.label}: {cause}")
        return with_samples(cell, max(1, round(train.epochs * samples))).train.steps
    timings = (each.timing.step_seconds for each in results if each.timing)
    if not (train.seconds and (step_seconds := list(filter(None, timings)))):
        return None
    compiling = compile_seconds(result.figures) * train.count_compile
    return on_grid((train.seconds - compiling) / median(step_seconds))


def _count(cell: Cell) -> list[Trial]:
    plain = cell.replace(
        label=cell.workload.label,
        choices={},
        varied={},
        train=Train(timeout=cell.train.timeout),
        versions={},
    )
    return [Trial(cell=plain, seed=0, purpose="count")]


def _calibrations(cell: Cell) -> list[Trial]:
    assert cell.train.seconds
    compiles = cell.compiles or Trait.COMPILES_ITSELF in cell.choices["optimizer"].traits
    rounds = 1 if compiles else _ROUNDS  # each trial would compile anew
    # A power of two, so that a small change of the budget keeps the calibration.
    seconds = 2.0 ** round(math.log2(cell.train.seconds * _CALIBRATION_SHARE / rounds))
    first = calibration_of(cell, min(max(seconds, _SHORTEST), _LONGEST), _CALIBRATION_STEPS)
    return [Trial(cell=first.cell, seed=seed, purpose="calibrate") for seed in range(rounds)]


def calibration_of(cell: Cell, seconds: float, most_steps: int) -> Trial:
    """The trial that times a cell's steps for about that long."""
    short = cell.with_train(
        steps=most_steps,
        seconds=seconds,
        schedule=Schedule(warmup=_WARMUP_STEPS),
        eval_every=0,
        eval_samples=None,
        eval_batch_size=None,
    )
    optimizer = cell.choices["optimizer"]
    options = _without_sizes(optimizer.options, optimizer.technique.with_defaults({}))
    alike = Choice.model_validate(optimizer.model_dump() | {"options": options, "twin": 0})
    short = short.replace(choices=cell.choices | {"optimizer": alike})
    return Trial(cell=short, seed=0, purpose="calibrate")


def _without_sizes(options: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    def is_size(key: str, value: Any) -> bool:
        return key in _SAME_SPEED and bool(value or (key, value) == ("weight_decay", 0))

    def plain(key: str, value: Any) -> Any:
        if isinstance(value, dict):  # parameter groups
            return _without_sizes(value, defaults)
        return (defaults.get(key) or _ANY_SIZE) if is_size(key, value) else value

    def only_sizes(group: dict[str, Any]) -> bool:
        return all(is_size(key, value) for key, value in group.items())

    found = {key: plain(key, value) for key, value in options.items()}
    if all(map(only_sizes, found.get("param_groups", {}).values())):
        found.pop("param_groups", None)  # so that tuning a group's lr needs no new calibration
    return found
