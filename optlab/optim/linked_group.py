"""A wrapper's parameter group, which passes its options on to the inner optimizers."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optlab.optim.groups import ParamGroup
from optlab.optim.packing import PACKED

# These describe a group's tensors, which differ between a wrapper and its inner optimizers.
_OWN_KEYS = frozenset({"params", "param_names", "param_offset", PACKED})


class LinkedGroup(dict[str, Any]):
    """A group of the model's parameters whose options are those of some inner groups.

    A write reaches them at once, so the lr that a scheduler sets and logs is the one in use. They
    are found by position, because loading a state replaces an optimizer's group dictionaries.
    """

    def __init__(self, group: ParamGroup, links: list[tuple[Optimizer, int]]) -> None:
        super().__init__(group)
        self.links = links

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key not in _OWN_KEYS:
            for optimizer, index in self.links:
                optimizer.param_groups[index][key] = value

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def refresh(self) -> None:
        """Copy back what the inner optimizer wrote, such as its defaults or Prodigy's `d`."""
        for optimizer, index in self.links[:1]:
            super().update(options_of(optimizer.param_groups[index]))

    def share_tensors(self) -> None:
        """Give all inner groups one tensor lr, since schedulers change such an lr in place."""
        self.update({key: value for key, value in self.items() if isinstance(value, Tensor)})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self), self.links)


def options_of(group: ParamGroup) -> ParamGroup:
    return {key: value for key, value in group.items() if key not in _OWN_KEYS}
