"""The parallel axis."""

from optlab.catalog.technique import Technique

ENTRIES: tuple[Technique, ...] = (
    Technique(axis="parallel", name="single", summary="One process on one device"),
)
