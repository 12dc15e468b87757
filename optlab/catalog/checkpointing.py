"""The checkpointing axis."""

from optlab.catalog.technique import Technique

ENTRIES: tuple[Technique, ...] = (
    Technique(axis="checkpointing", name="none", summary="Keep every activation"),
)
