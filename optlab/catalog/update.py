"""The update axis."""

from optlab.catalog.technique import Technique
from optlab.catalog.traits import Trait

ENTRIES: tuple[Technique, ...] = (
    Technique(
        axis="update", name="after-backward", summary="Step once the backward pass has ended"
    ),
    Technique(
        axis="update",
        name="in-backward",
        summary="Update each parameter as its gradient arrives, then free the gradient",
        target="optlab.worker.treatments.wrappers:InBackwardTreatment",
        traits=(Trait.RELEASES_GRADIENTS,),
        aliases=("per-layer", "layerwise"),
    ),
)
