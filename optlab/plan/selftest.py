"""The checks of `optlab selftest`, the most important first. The catalog decides what they are."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from optlab import catalog
from optlab.catalog import AXES, OptimizerTechnique, Technique, measures
from optlab.catalog.host import Host
from optlab.catalog.traits import Trait
from optlab.config.suite import Suite, load_suite
from optlab.plan.cells import expand
from optlab.plan.rules import conflicts_of, judge
from optlab.schema.trial import Cell, Choice

_JOBS = "optlab.worker.selftest."
_CPU_MODEL = {"name": "gpt", "size": "tiny"}
# Two blocks keep compiling short. The width makes tensors large enough to page and to take FP8.
_ACCELERATOR_MODEL = {"name": "gpt", "depth": 2, "heads": 8, "width": 512, "context": 128}
_TRAIN = {
    "steps": 20,
    "eval_samples": 32,
    "eval_every": 0,
    "save_on_interrupt": False,
    "save_on_oom": False,
}
_SHORT_RUN = {"update_proj_gap": 8, "cold": False}
"""Options that suit a short trial, for the techniques that have them."""
_SLOW = {Trait.COMPILED, Trait.COMPILES_ITSELF, Trait.DISTRIBUTED}
_ESTIMATED = ("adamw", "bf16-mixed", "recompute", "compact-adamw", "in-backward", "chunked")
_LIMIT_SECONDS, _SLOW_LIMIT_SECONDS = 60.0, 300.0


@dataclass(frozen=True, kw_only=True)
class Check:
    section: str
    name: str
    limit_seconds: float = _LIMIT_SECONDS
    """After this long on a machine of ordinary speed, it is taken to hang."""

    @property
    def title(self) -> str:
        return f"{self.section}: {self.name}"


@dataclass(frozen=True, kw_only=True)
class JobCheck(Check):
    """A function of the worker's, which takes the device and the arguments."""

    target: str
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class TrialCheck(Check):
    """A short trial, which must be `ok`."""

    cell: Cell
    same_loss_as: Cell | None = None


@dataclass(frozen=True, kw_only=True)
class EstimateCheck(Check):
    """The estimate of a cell against the peak that its TrialCheck measured."""

    cell: Cell


def plan_checks(host: Host) -> list[Check]:
    """Trials that compile or start several processes come last, as each costs as much as ten."""
    fused = tuple(
        entry.name
        for entry in AXES["optimizer"].entries
        if isinstance(entry, OptimizerTechnique) and entry.factory.startswith("optlab.optim.fused:")
    )
    trials = list(_trial_checks(host))
    slow = [check for check in trials if check.limit_seconds == _SLOW_LIMIT_SECONDS]
    steps = _job("speed", "optimizer steps", "speed:measure_steps", *fused)
    checks: list[Check] = [
        _job("meters", "clock", "clock:check_clock"),
        _job("meters", "memory", "memory:check_memory_meter"),
        *(_job("kernels", name, "kernels:check_kernels", name) for name in fused),
        *(check for check in trials if check not in slow),
        _job("speed", "device", "speed:measure_rates"),
        replace(steps, limit_seconds=_SLOW_LIMIT_SECONDS),
        *(
            EstimateCheck(section="estimate", name=check.name, cell=check.cell)
            for check in trials
            if check.name in _ESTIMATED
        ),
        # An optimizer that compiles itself is another library's, and the slowest of all.
        *sorted(slow, key=lambda check: check.section == "optimizer"),
    ]
    factor = 1 if host.device == "cpu" else 2  # accelerators compile kernels at their first use
    return [replace(check, limit_seconds=factor * check.limit_seconds) for check in checks]


def _job(section: str, name: str, target: str, *arguments: str) -> JobCheck:
    return JobCheck(section=section, name=name, target=_JOBS + target, arguments=arguments)


def families() -> list[list[Technique]]:
    """Optimizers of one library that a trial treats alike are a family. Any other entry is one.

    The default optimizer's family comes first, and its trial stands for every axis's default.
    """
    alike: dict[Any, list[Technique]] = {}
    for entry in _entries():
        key: Any = (entry.axis, entry.name)
        if isinstance(entry, OptimizerTechnique):
            options = entry.with_defaults({})
            library = entry.factory.partition(":")[0]
            packages = frozenset(need.package for need in entry.needs_with(options))
            key = (library, packages, entry.target, entry.traits_with(options), *entry.fixed)
        elif entry is catalog.default(entry.axis):
            continue
        alike.setdefault(key, []).append(entry)
    return list(alike.values())


def _entries() -> list[Technique]:
    """Ours alone: a plug-in's fault is not this installation's."""
    return [*(entry for axis in AXES.values() for entry in axis.entries), *measures.ENTRIES]


def _trial_checks(host: Host) -> Iterator[TrialCheck]:
    on_cpu = host.device == "cpu"
    model, batch_size = (_CPU_MODEL, 4) if on_cpu else (_ACCELERATOR_MODEL, 16)
    base = {"workload": model, "train": _TRAIN | {"batch_size": batch_size}}
    suite = load_suite(base)
    choices = _choices(base, _SHORT_RUN | {"ranks": 2 if on_cpu else min(2, host.device_count)})
    baseline = _cell(suite, host)

    def valid_cell(entry: Technique) -> Cell:
        """With the first other choice that it needs, if any: nf4 is invalid without LoRA."""
        own = choices[entry.axis, entry.name]
        others = (_cell(suite, host, own, x) for x in choices.values() if x.axis != own.axis)
        alone = _cell(suite, host, own)
        return next((cell for cell in chain([alone], others) if not conflicts_of(cell)), alone)

    for family in families():
        members = [(entry, valid_cell(entry)) for entry in family]
        entry, cell = min(members, key=lambda pair: judge(pair[1], host).status != "runnable")
        same_loss = entry.axis in AXES and not AXES[entry.axis].changes_arithmetic
        slow = any(_SLOW & choice.traits for choice in cell.choices.values())
        yield TrialCheck(
            section=entry.axis,
            name=entry.name,
            limit_seconds=_SLOW_LIMIT_SECONDS if slow else _LIMIT_SECONDS,
            cell=cell,
            same_loss_as=baseline if same_loss and cell.measure == baseline.measure else None,
        )


def _choices(base: dict[str, Any], options: dict[str, Any]) -> dict[tuple[str, str], Choice]:
    """Every entry by axis and name, read as a suite's would be, with those options that it has."""
    listed = {
        name: [
            {"name": entry.name} | {key: options[key] for key in options if key in entry.options}
            for entry in axis.entries
        ]
        for name, axis in AXES.items()
    }
    found = [*chain(*load_suite(base | {"vary": listed}).axes.values())]
    found += [load_suite(base | {"measure": entry.name}).measure for entry in measures.ENTRIES]
    return {(choice.axis, choice.name): choice for choice in found}


def _cell(suite: Suite, host: Host, *choices: Choice) -> Cell:
    axes = {choice.axis: [choice] for choice in choices}
    [measure] = axes.pop("measure", [suite.measure])
    return expand(replace(suite, axes=suite.axes | axes, measure=measure), host)[0]
