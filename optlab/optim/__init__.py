"""Optimizers for your own training code. They need torch and nothing of the harness."""

from importlib import import_module
from typing import Any

_HOMES = {
    "factory": ["create", "param_groups"],
    "galore": ["GaLoreAdamW", "GaLoreAdafactor", "GaLoreAdamW8bit", "QGaLoreAdamW8bit", "galore_param_groups"],
    "loss_scaler": ["DynamicLossScaler"],
    "master_weights": ["MasterWeights"],
    "memory_efficient": ["MemoryEfficientFP16"],
    "in_backward": ["InBackward"],
    "fused": ["CompactAdamW", "CompactLion", "CompactSGD", "FusedProdigy", "FusedDAdaptAdam", "FusedScheduleFreeAdamW"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"optlab.optim.{module}"), name)
    raise AttributeError(name)
