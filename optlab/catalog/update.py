"""The update axis."""

from optlab.catalog.technique import Technique

ENTRIES: tuple[Technique, ...] = (
    Technique(
        axis="update", name="after-backward", summary="Step once the backward pass has ended"
    ),
)
