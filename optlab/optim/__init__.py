"""Optimizers for your own training code. They need torch and nothing of the harness."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from optlab.optim.fused import (
    CompactAdamW,
    CompactLion,
    CompactMuon,
    CompactSGD,
    FusedDAdaptAdam,
    FusedProdigy,
    FusedScheduleFreeAdamW,
)
from optlab.optim.galore import (
    GaLoreAdafactor,
    GaLoreAdamW,
    GaLoreAdamW8bit,
    QGaLoreAdamW8bit,
    galore_param_groups,
)
from optlab.optim.in_backward import InBackward
from optlab.optim.loss_scaler import DynamicLossScaler
from optlab.optim.master_weights import MasterWeights
from optlab.optim.memory_efficient import MemoryEfficientFP16
from optlab.optim.schedules import is_schedule_free, lr_factor

if TYPE_CHECKING:
    from optlab.optim.factory import Builder, create, param_groups

__all__ = [
    "Builder",
    "CompactAdamW",
    "CompactLion",
    "CompactMuon",
    "CompactSGD",
    "DynamicLossScaler",
    "FusedDAdaptAdam",
    "FusedProdigy",
    "FusedScheduleFreeAdamW",
    "GaLoreAdafactor",
    "GaLoreAdamW",
    "GaLoreAdamW8bit",
    "InBackward",
    "MasterWeights",
    "MemoryEfficientFP16",
    "QGaLoreAdamW8bit",
    "create",
    "galore_param_groups",
    "is_schedule_free",
    "lr_factor",
    "param_groups",
]


def __getattr__(name: str) -> Any:
    """The factory's names load on first use, since they alone need the catalog."""
    if name in __all__:
        return getattr(import_module("optlab.optim.factory"), name)
    raise AttributeError(f"module 'optlab.optim' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *globals()})
