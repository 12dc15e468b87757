"""The optimizer axis."""

from optlab.catalog.optimizers import bnb, fused, galore, peers, stock, tuning_free

ENTRIES = (
    *stock.ENTRIES,
    *bnb.ENTRIES,
    *tuning_free.ENTRIES,
    *galore.ENTRIES,
    *fused.ENTRIES,
    *peers.ENTRIES,
)
