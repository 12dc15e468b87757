"""The optimizer axis."""

from optlab.catalog.optimizers import bnb, fused, galore, peers, stock, tuning_free, zoo

ENTRIES = (
    *stock.ENTRIES,
    *bnb.ENTRIES,
    *tuning_free.ENTRIES,
    *galore.ENTRIES,
    *fused.ENTRIES,
    *zoo.ENTRIES,
    *peers.ENTRIES,
)
