"""FP8 matmuls."""

from optlab.catalog.technique import Technique

ENTRIES: tuple[Technique, ...] = ()
