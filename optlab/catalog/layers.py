"""The layers axis."""

from optlab.catalog.technique import Technique

ENTRIES: tuple[Technique, ...] = (
    Technique(axis="layers", name="plain", summary="The layers as they are"),
)
