"""Arithmetic on the few numbers that a whole optimizer shares, such as Prodigy's d.

The same code runs on Python floats and on float64 tensors. With Triton they are tensors that stay
on the device and change in place, so a step never waits and a CUDA graph can replay it. Elsewhere
they are floats, as in the original optimizers.
"""

from typing import Any

import torch
from torch import Tensor

from optlab.optim.groups import ParamGroup


def where(condition: Any, yes: Any, no: Any) -> Any:
    if not isinstance(condition, Tensor):
        return yes if condition else no
    if not isinstance(yes, Tensor):
        yes = torch.full_like(condition, yes, dtype=torch.float64)
    return torch.where(condition, yes, no)


def maximum(a: Any, b: Any) -> Any:
    """Like Python's `max`, which keeps `a` when `b` is NaN."""
    return where(b > a, b, a)


def minimum(a: Any, b: Any) -> Any:
    return where(b < a, b, a)


def ratio(a: Any, b: Any) -> Any:
    """`a / b`, or zero where `b` is."""
    return where(b != 0, a / where(b != 0, b, 1.0), 0.0)


class Scalars:
    """Reads and writes such numbers in parameter groups. `device` is None for floats."""

    def __init__(self, device: torch.device | None) -> None:
        self.device = device

    def of(self, value: Any) -> Any:
        """An option or a sum, ready for arithmetic with the stored numbers."""
        if not isinstance(value, Tensor):
            return value
        if self.device is None:
            return value.item()
        if value.device.type == "cpu" and self.device.type != "cpu":
            return value.item()
        return value.to(self.device, torch.float64).reshape(())

    def read(self, group: ParamGroup, key: str) -> Any:
        value = group[key]
        if self.device is None:
            return self.of(value)
        if not (isinstance(value, Tensor) and value.device == self.device):
            group[key] = torch.full((), float(value), dtype=torch.float64, device=self.device)
        return group[key]

    def write(self, groups: list[ParamGroup], when: Any, **values: Any) -> None:
        """Store `values` in every group if `when` holds."""
        new = {key: where(when, value, self.read(groups[0], key)) for key, value in values.items()}
        for key, value in new.items():
            if self.device is not None:
                value = self.read(groups[0], key).fill_(value)
            for group in groups:
                group[key] = value
