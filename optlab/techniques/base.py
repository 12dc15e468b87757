"""The base class of a plug-in's treatment, at the path that plug-ins import it from."""

from optlab.worker.treatments.base import Context, Treatment, in_words

__all__ = ["Context", "Treatment", "in_words"]
