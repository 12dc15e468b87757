"""Results that their folder could not take. They wait in the cache for the next run."""

import os
from collections.abc import Iterator
from pathlib import Path

from optlab.files import cache_folder, write_text
from optlab.schema.trial import digest


def keep(path: Path, text: str) -> Path | None:
    """Where the text that was meant for `path` now is, if the cache took it."""
    kept = _place(path.parent) / path.name
    try:
        write_text(kept, text)
    except OSError:
        return None
    return kept


def waiting(folder: Path) -> Iterator[Path]:
    """The files that were meant for a folder, under the names that they would have there."""
    place = _place(folder)
    return place.glob("[!.]*.json") if os.path.isdir(place) else iter(())


def _place(folder: Path) -> Path:
    return cache_folder() / "unsaved" / digest(os.path.realpath(folder))
