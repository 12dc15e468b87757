"""Optional peers."""

from optlab.catalog.technique import Technique

ENTRIES: tuple[Technique, ...] = ()
