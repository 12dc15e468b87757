"""Deciding whether a cell can run on a host, with every reason why not."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from optlab.catalog.host import Host
from optlab.catalog.parallel import one_lr_key
from optlab.catalog.param_groups import flat_options
from optlab.catalog.rules import RULES, Conflict
from optlab.catalog.traits import Trait
from optlab.data import hub
from optlab.schema.trial import Cell, Choice, default_choice


@dataclass(frozen=True)
class Verdict:
    status: Literal["runnable", "invalid", "unavailable"]
    """`invalid` anywhere, or `unavailable` on this host."""
    reason: str | None = None


def judge(cell: Cell, host: Host) -> Verdict:
    conflicts = conflicts_of(cell)
    unmet = [
        _unmet(choice.name, cause, conflicts)
        for choice in _choices(cell)
        for need in choice.needs
        if (cause := need.unmet_reason(host))
    ]
    unmet += _engine_lacks_fp16(cell, host) + _lacks_weights(cell.workload)
    if not conflicts and not unmet:
        return Verdict("runnable")
    reason = _joined(conflicts + unmet)
    return Verdict("invalid" if conflicts else "unavailable", reason)


def conflicts_of(cell: Cell) -> list[str]:
    """The conflicts that make a cell invalid on any machine."""
    return list(_unused(cell)) or list(_conflicts(cell))


def _unmet(name: str, cause: str, conflicts: list[str]) -> str:
    """A missing package stands alone where naming the technique again would add nothing."""
    package = re.match(r"needs (\S+), which (is not installed.*)", cause)
    if package and (package[1] == name or " ".join(conflicts).count(name) > 1):
        return " ".join(package.groups())
    return f"{name} {cause}"


def _joined(reasons: list[str]) -> str:
    """Reasons that begin with the same technique stand together, and name it once."""
    by_subject: dict[str, list[str]] = {}
    for reason in dict.fromkeys(reasons):
        subject, _, rest = reason.partition(" ")
        earlier = by_subject.setdefault(subject, [])
        goes_on = earlier and re.match(r"\w+s ", rest) and not subject.endswith(":")
        if goes_on and "; " not in earlier[-1]:  # after a second clause, "it" would be unclear
            reason = f"It also {rest}".replace("also is", "is also", 1)
        earlier.append(reason)
    return " ".join(reason for alike in by_subject.values() for reason in alike)


def _engine_lacks_fp16(cell: Cell, host: Host) -> list[str]:
    """torch emulates fp16 on any CPU, but DeepSpeed asks for the instructions."""
    in_fp16 = cell.choices["precision"].technique.fixed.get("weights") == "float16"
    emulated = host.device == "cpu" and "float16" not in host.native_dtypes
    if in_fp16 and emulated and Trait.ENGINE in cell.choices["parallel"].traits:
        return ["deepspeed needs fp16 instructions, which this CPU lacks. Use bf16-master."]
    return []


def _lacks_weights(workload: Choice) -> list[str]:
    options = workload.options
    if workload.name != "hf" or not options.get("pretrained"):
        return []
    if hub.lacks_weights_offline(options["model"], options.get("revision")):
        return [
            f"{options['model']}: offline mode is on, and the Hugging Face cache lacks its "
            "weights. Unset HF_HUB_OFFLINE, or set pretrained to false."
        ]
    return []


def _scheduler_conflicts(cell: Cell, holders: dict[Trait, str]) -> Iterator[str]:
    parallel = cell.choices["parallel"]
    if Trait.ENGINE not in parallel.traits or not (scheduler := parallel.options.get("scheduler")):
        return
    scales_lr = any(
        name.endswith(".lr") or (name.endswith(".lr_scale") and value != 1)
        for name, value in flat_options(cell.choices["optimizer"].options).items()
    )
    if Trait.SCHEDULE_FREE in holders:
        yield f"{holders[Trait.SCHEDULE_FREE]} takes no scheduler from DeepSpeed. Drop either."
    elif scales_lr and (key := one_lr_key(scheduler)):
        yield (
            f"DeepSpeed's scheduler would overwrite the lr that param_groups sets, by its {key}. "
            "Use train.schedule, or a Warmup scheduler without warmup_max_lr."
        )


def _choices(cell: Cell) -> tuple[Choice, ...]:
    return (cell.workload, cell.measure, *cell.choices.values())


def _unused(cell: Cell) -> Iterator[str]:
    """Choices that the measure would ignore, so that their rows would only repeat another."""
    for axis, cause in cell.measure.technique.unused_axes.items():
        choice = cell.choices[axis]
        if not choice.is_default or choice.options != default_choice(axis).options:
            yield (
                f"{choice.label} cannot be compared: {_holder(cell.measure)} {cause}. "
                f"Leave the {axis} axis out, or use measure: train."
            )


def _conflicts(cell: Cell) -> Iterator[str]:
    holders = {trait: _holder(choice) for choice in _choices(cell) for trait in choice.traits}
    if Trait.TRAINS in holders and cell.train.clip:
        holders[Trait.CLIPS] = "gradient clipping"
    if Trait.TRAINS in holders and cell.train.accumulation > 1:
        holders[Trait.ACCUMULATES] = "train.accumulation"
    schedule = cell.varied.get("schedule")
    decays = cell.train.schedule.name != "constant"
    if schedule and not schedule.first and decays and Trait.SCHEDULE_FREE in holders:
        yield (
            f"{holders[Trait.SCHEDULE_FREE]} takes only the warm-up from a schedule, so "
            f"{schedule.label} would not be applied. Exclude this cell, or vary the warm-up of a "
            "constant schedule."
        )
    yield from _scheduler_conflicts(cell, holders)
    copied = {Trait.ENGINE, Trait.FP32_COPIES, Trait.SCHEDULE_FREE} <= holders.keys()
    if copied and Trait.PARTITIONS not in holders:  # partitioning has a rule of its own
        yield (
            f"{holders[Trait.ENGINE]} steps its own master weights, so the averaged weights of "
            f"{holders[Trait.SCHEDULE_FREE]} would never reach evaluation. Use ddp or fsdp2."
        )
    for rule in RULES:
        if rule.a not in holders:
            continue
        if isinstance(rule, Conflict):
            if rule.b in holders:
                yield rule.reason.format(a=holders[rule.a], b=holders[rule.b])
        elif rule.within in holders and rule.needs not in holders:
            yield rule.reason.format(a=holders[rule.a])


def _holder(choice: Choice) -> str:
    return f"measure: {choice.name}" if choice.axis == "measure" else choice.name
