"""The file that a path in a suite or a config means."""

import os
import unicodedata
from pathlib import Path

from optlab.errors import InputError


def path_from(folder: Path, value: str) -> Path:
    """An absolute path. Links stay unresolved, since a link's name tells the format.

    A suite travels between systems, so where nothing has the name as written, it is tried with
    Windows's backslashes as slashes, and with accents composed or, as on macOS, decomposed.
    """
    slashed = value.replace("\\", "/")
    spellings = (value, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))
    paths = [Path(folder, os.path.expanduser(each)).absolute() for each in spellings]
    for path in paths:
        try:
            path.stat()
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise InputError(f"{path}: cannot be read: {cause}") from None
        return path
    return paths[0]


def existing(folder: Path, value: str) -> Path | None:
    """The same for text that need not be a path at all."""
    try:
        path = path_from(folder, value)
    except InputError:
        return None
    return path if path.exists() else None
