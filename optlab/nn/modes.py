"""Keeping each module in its own train or eval mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


def start_training(model: nn.Module) -> None:
    """Call the model's own `train`, which may freeze layers, and keep in eval mode what was."""
    frozen = [module for module in model.modules() if not module.training]
    model.train()
    modes = {module: module.training for module in model.modules()}
    _restore(model, modes | dict.fromkeys(frozen, False))


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """Afterwards, put each module back in its mode."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        _restore(model, modes)


def _restore(model: nn.Module, modes: dict[nn.Module, bool]) -> None:
    # Through `train`, which some layers override. It is recursive, so parents come first.
    for module in model.modules():
        if module.training != modes.get(module, module.training):
            module.train(modes[module])
    for module, mode in modes.items():  # one that has two parents may have been switched again
        module.training = mode
