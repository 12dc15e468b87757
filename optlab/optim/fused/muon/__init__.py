"""Muon with 8-bit momentum: the optimizer, its batches, the ranks' shares and the iteration."""

from optlab.optim.fused.muon.optimizer import CompactMuon

__all__ = ["CompactMuon"]
