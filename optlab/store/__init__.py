"""Result folders and their formats. No torch."""

from optlab.store.folder import ResultFolder

__all__ = ["ResultFolder"]
