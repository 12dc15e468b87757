"""The adapter axis."""

from optlab.catalog.technique import Technique

ENTRIES: tuple[Technique, ...] = (
    Technique(axis="adapter", name="none", summary="Train every weight"),
)
