"""Fused optimizers: one pass over memory, on CUDA (Triton), on the CPU (C) or in plain torch.

The update rule (`rules`), the stored format (`format`, `codes`, `rounding`) and the launching
(`plan`, `table`) are kept apart, and each back end has one loop that joins them.
"""

from optlab.optim.fused.adaptive import FusedDAdaptAdam, FusedProdigy
from optlab.optim.fused.compact import CompactAdamW, CompactLion, CompactSGD
from optlab.optim.fused.muon import CompactMuon
from optlab.optim.fused.schedule_free import FusedScheduleFreeAdamW

__all__ = [
    "CompactAdamW",
    "CompactLion",
    "CompactMuon",
    "CompactSGD",
    "FusedDAdaptAdam",
    "FusedProdigy",
    "FusedScheduleFreeAdamW",
]
