"""Turning a budget of epochs or seconds into each cell's steps.

A short stored trial measures what the steps depend on. After that a cell is an ordinary one, whose
trials are identified by their steps, so a repeated run trains nothing.
"""

import math
from typing import Any

from optlab.catalog.host import Host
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
_SHORTEST, _LONGEST = 0.5, 32.0
"""The seconds for which a calibration times steps."""
_CALIBRATION_STEPS = 100_000
"""More than any calibration needs."""
_WARMUP_STEPS = 5_000
"""So long that a poor lr does not diverge."""
_SAME_SPEED = ("lr", "lr_scale", "weight_decay")
"""Options whose size does not change a step's time, so that a sweep shares one calibration."""
_ANY_SIZE = 1e-3


def measurements(cells: list[Cell], host: Host) -> dict[str, Trial]:
    """By cell id, the trial whose result gives the cell its steps. Cells may share one."""
    make = {"seconds": _calibration, "epochs": _count}
    return {
        cell.id: make[cell.train.budget](cell)
        for cell in cells
        if cell.train.budget in make and judge(cell, host).status == "runnable"
    }


def with_steps(cells: list[Cell], results: dict[str, Result]) -> list[Cell]:
    """The cells with their steps, from the results of `measurements` by cell id.

    A cell whose calibration failed takes the fewest steps of any, so that its own trials fail too
    and give the reason. If they do not, the report says that it missed the budget.
    """
    steps = {cell.id: _steps(cell, results[cell.id]) for cell in cells if cell.id in results}
    fewest = min(filter(None, steps.values()), default=None)
    flops: dict[str, float] = {}  # by group, of its first cell that was calibrated
    for cell in cells:
        if cell.id in results and (found := results[cell.id].figures.get("flops_per_sample")):
            flops.setdefault(cell.group, found)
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


def _steps(cell: Cell, result: Result) -> int | None:
    train = cell.train
    if train.epochs:
        if not (samples := result.figures.get("samples_per_epoch")):
            cause = result.reason or "its training data is empty"
            raise InputError(f"train.epochs: cannot count {cell.workload.label}: {cause}")
        return with_samples(cell, max(1, round(train.epochs * samples))).train.steps
    if not (train.seconds and result.timing and result.timing.step_seconds):
        return None
    compiling = compile_seconds(result.figures) * train.count_compile
    return on_grid((train.seconds - compiling) / result.timing.step_seconds)


def _count(cell: Cell) -> Trial:
    plain = cell.replace(
        label=cell.workload.label,
        choices={},
        varied={},
        train=Train(timeout=cell.train.timeout),
        versions={},
    )
    return Trial(cell=plain, seed=0, purpose="count")


def _calibration(cell: Cell) -> Trial:
    assert cell.train.seconds
    # A power of two, so that a small change of the budget keeps the calibration.
    seconds = 2.0 ** round(math.log2(cell.train.seconds * _CALIBRATION_SHARE))
    return calibration_of(cell, min(max(seconds, _SHORTEST), _LONGEST), _CALIBRATION_STEPS)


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
    def plain(key: str, value: Any) -> Any:
        if isinstance(value, dict):  # parameter groups
            return _without_sizes(value, defaults)
        return (defaults.get(key) or _ANY_SIZE) if key in _SAME_SPEED and value else value

    return {key: plain(key, value) for key, value in options.items()}
