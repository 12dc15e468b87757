"""Our fused optimizers."""

from optlab.catalog.technique import Technique

ENTRIES: tuple[Technique, ...] = ()
