"""Verifying `param_groups`: what each group took, and that the optimizer kept its options."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optlab.catalog.param_groups import Rules
from optlab.optim.factory import all_taken_note
from optlab.optim.group_rules import find_members
from optlab.optim.groups import ParamGroup
from optlab.schema.result import Evidence
from optlab.worker.treatments.base import Treatment

_NAMES_SHOWN = 4


class GroupWatch:
    """Build it before an engine shards the model, since it counts the parameters' values."""

    def __init__(self, treatment: Treatment, rules: Rules) -> None:
        self._treatment, self._rules = treatment, rules
        members = find_members(treatment.run.model, rules)
        self._sizes = {
            selector: {name: param.numel() for name, param in params.items()}
            for selector, params in members.items()
        }
        self._keys = {name for rule in rules.values() for name in rule} | {"lr"}
        self._lost: set[str] = set()
        recorder = treatment.run.recorder
        if rules:
            recorder.details["param_groups"] = {each: list(own) for each, own in members.items()}
        recorder.notes += [all_taken_note(each) for each, own in members.items() if not own]

    def wanted(self, groups: list[ParamGroup]) -> list[tuple[Tensor, str, Any]]:
        """Each option that a parameter is to get. Ask first: optimizers write into the groups."""
        return [
            (param, key, group[key])
            for group in (groups if self._rules else ())
            for key in self._keys & group.keys()
            for param in group["params"]
        ]

    def check(self, optimizer: Optimizer, wanted: list[tuple[Tensor, str, Any]]) -> None:
        live = {id(p): [group] for group in optimizer.param_groups for p in group["params"]}
        for param, key, value in wanted:
            groups = live.get(id(param), optimizer.param_groups)  # It may work on copies.
            if not any(_agree(group.get(key), value) for group in groups):
                self._lost.add(key)

    def evidence(self) -> Iterator[Evidence]:
        for selector, rule in self._rules.items():
            sizes = self._sizes[selector]
            names = list(sizes)
            observed = f"{len(names)} tensor{'s' * (len(names) != 1)}"
            observed += f" of {sum(sizes.values()):,} values"
            if names:
                more = len(names) - _NAMES_SHOWN
                observed += f": {', '.join(names[:_NAMES_SHOWN])}" + f" and {more} more" * (
                    more > 0
                )
            lost = self._lost & {"lr" if name == "lr_scale" else name for name in rule}
            if lost:
                observed += f", for which the optimizer did not keep {', '.join(sorted(lost))}"
            options = ", ".join(f"{name}={_text(value)}" for name, value in rule.items())
            claim = f"the group {selector} with {options or 'no options of its own'}"
            yield self._treatment.saw(claim, observed, not lost)


def _agree(found: Any, wanted: Any) -> bool:
    if isinstance(found, Tensor):  # torchao keeps its lr in fp32
        return math.isclose(float(found), wanted, rel_tol=1e-6)
    return bool(found == wanted)


def _text(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
