"""Half-precision weights with fp32 updates."""

from optlab.catalog.technique import Technique

ENTRIES: tuple[Technique, ...] = ()
