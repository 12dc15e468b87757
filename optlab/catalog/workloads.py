"""The reference workloads."""

from optlab.catalog.technique import Technique

ENTRIES: tuple[Technique, ...] = ()
