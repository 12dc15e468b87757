"""The GaLore family."""

from optlab.catalog.technique import Technique

ENTRIES: tuple[Technique, ...] = ()
