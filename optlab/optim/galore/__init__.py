"""GaLore and Q-GaLore: optimizer state in a low-rank subspace of each gradient."""

from optlab.optim.galore.adafactor import GaLoreAdafactor
from optlab.optim.galore.adamw import GaLoreAdamW
from optlab.optim.galore.adamw8bit import GaLoreAdamW8bit
from optlab.optim.galore.base import GaLoreOptimizer, Projection
from optlab.optim.galore.groups import galore_param_groups
from optlab.optim.galore.int8_model import dequantize_weights, quantize_weights
from optlab.optim.galore.int8_tensor import Int8Weight
from optlab.optim.galore.qgalore import QGaLoreAdamW8bit

__all__ = [
    "GaLoreAdafactor",
    "GaLoreAdamW",
    "GaLoreAdamW8bit",
    "GaLoreOptimizer",
    "Int8Weight",
    "Projection",
    "QGaLoreAdamW8bit",
    "dequantize_weights",
    "galore_param_groups",
    "quantize_weights",
]
