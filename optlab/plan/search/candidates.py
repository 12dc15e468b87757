"""The cells that a search chooses from, sorted by update rule and by arithmetic."""

import dataclasses
from typing import Any

from optlab import catalog
from optlab.catalog import OptimizerTechnique
from optlab.catalog.host import Host
from optlab.catalog.param_groups import flat_options
from optlab.catalog.traits import Trait
from optlab.config.choices import ChoiceReader
from optlab.config.document import Document
from optlab.config.suite import Suite
from optlab.plan.cells import expand
from optlab.plan.rules import judge
from optlab.plan.tuning import arithmetic_of
from optlab.schema.trial import Cell, Choice, digest

_OPTIMIZERS = (
    *("adamw-fused", "muon", "compact-muon", "normuon", "soap", "schedulefree-adamw"),
    *("adafactor", "adamw-8bit", "compact-adamw"),
)
_SAVE_MEMORY = {
    "checkpointing": ["none", "recompute"],
    "cross_entropy": ["full", "chunked"],
    "update": ["after-backward", "in-backward"],
}
COMPILES_FROM_SECONDS = 600
"""In a shorter search, inductor's cold compile would take a large share of the time."""
_NOT_OF_THE_RULE = ("lr", "weight_decay", "state_bits", "rounding", "backend", "seed")


def check_searchable(suite: Suite) -> None:
    error = suite.document.error
    if len(suite.workloads) > 1:
        raise error(("workload",), "a search takes one workload. Run one search for each.")
    if suite.measure.name != catalog.default("measure").name:
        raise error(("measure",), f"a search compares losses, and {suite.measure.name} has none")
    if "steps" in suite.settings:
        raise error((suite.mode, "steps"), "a search chooses each cell's steps. Set train.steps.")


def is_curated(suite: Suite) -> bool:
    """Whether the suite has one cell, and so leaves the candidates to the search."""
    return all(len(values) == 1 for values in (*suite.axes.values(), *suite.settings.values()))


def candidate_cells(suite: Suite, host: Host, seconds: float, saves_memory: bool) -> list[Cell]:
    """The suite's cells. The axes that it leaves out get the values that are worth trying."""
    added: dict[str, list[Any]] = dict(_SAVE_MEMORY) if saves_memory else {}
    if is_curated(suite):
        added |= {"optimizer": list(_OPTIMIZERS), "precision": _precisions(host)}
        if seconds >= COMPILES_FROM_SECONDS:
            added["compile"] = ["eager", {"name": "inductor", "cold": False}]
    listed = suite.document.value.get(suite.mode) or {}
    reader = ChoiceReader(Document({}, "search"), suite.folder, tuple)
    extra = {
        axis: [
            choice
            for choice in reader.read_axis(axis, values, (axis,))
            if not any(need.unmet_reason(host) for need in choice.needs)
        ]
        for axis, values in added.items()
        if axis not in listed
    }
    if suite.mode == "vary" and not is_curated(suite):
        # Each of its cells may need every way to save memory, which `vary` would not combine.
        ways = expand(
            dataclasses.replace(
                suite, mode="matrix", axes=_firsts(suite) | extra, settings={}, exclude=[]
            ),
            host,
        )
        return [
            cell.replace(
                choices=cell.choices | {axis: way.choices[axis] for axis in extra},
                label=" / ".join(
                    [
                        cell.label,
                        *(way.labels[axis] for axis in extra if not way.choices[axis].is_default),
                    ]
                ),
            )
            for cell in expand(suite, host)
            for way in ways
        ]
    return expand(dataclasses.replace(suite, mode="matrix", axes=suite.axes | extra), host)


def written_cells(suite: Suite, cells: list[Cell]) -> list[Cell]:
    """Those of the candidates that the suite itself lists."""
    if is_curated(suite):
        return []
    listed = suite.document.value.get(suite.mode) or {}
    added = [axis for axis in _SAVE_MEMORY if axis not in listed]
    return [cell for cell in cells if all(cell.choices[axis].is_default for axis in added)]


def _firsts(suite: Suite) -> dict[str, list[Choice]]:
    return {axis: values[:1] for axis, values in suite.axes.items()}


def _precisions(host: Host) -> list[str]:
    """The device's usual precision first, then the others that it does not emulate."""
    bf16 = ["bf16-mixed", "bf16-true"] * ("bfloat16" in host.native_dtypes)
    if host.device in ("cpu", "mps"):
        return ["fp32", *bf16]
    mixed = bf16 or ["fp16-mixed"] * ("float16" in host.native_dtypes) or ["fp32"]
    return [*mixed, "fp8-ao"] if host.device == "cuda" else mixed


def by_arithmetic(cells: list[Cell], host: Host) -> list[list[Cell]]:
    """The runnable cells, in lists whose members differ only in speed and memory."""
    alike: dict[tuple[str, ...], list[Cell]] = {}
    for cell in cells:
        if judge(cell, host).status == "runnable":
            alike.setdefault(arithmetic_of(cell), []).append(cell)
    return list(alike.values())


def rule_of(cell: Cell) -> str:
    """Equal for cells that are variants of one update rule: fused, 8-bit, or in another dtype."""
    optimizer = cell.choices["optimizer"]
    entry = optimizer.technique
    assert isinstance(entry, OptimizerTechnique)
    defaults = entry.with_defaults({})
    own = {
        name: value
        for name, value in flat_options(optimizer.options).items()
        if name not in _NOT_OF_THE_RULE and value != defaults.get(name)
    }
    model = [cell.choices[axis].id for axis in ("layers", "adapter")]
    settings = [cell.samples_per_step, cell.train.clip, repr(cell.train.schedule)]
    return digest([entry.variant_of or entry.name, optimizer.digests, own, model, settings])


def is_lossy(cell: Cell) -> bool:
    """Whether it rounds its weights or state, and so should not stand for its rule."""
    traits = {trait for choice in cell.choices.values() for trait in choice.traits}
    return bool(traits & {Trait.HALF_WEIGHTS, Trait.LOW_BIT_STATE, Trait.FP8_LINEARS})
