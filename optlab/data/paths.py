"""The file that a path in a suite or a config means."""

import os
import unicodedata
from pathlib import Path

from optlab.errors import InputError


def path_from(folder: Path, value: str) -> Path:
    """An absolute path. Links stay unresolved, since a link's name tells the format.

    Suites move between systems. If the name does not exist as written, this tries it with
    backslashes as slashes, and in both Unicode normal forms (macOS uses NFD).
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
    """Like `path_from`, but None unless the file exists. `value` need not be a path."""
    try:
        path = path_from(folder, value)
    except InputError:
        return None
    return path if path.exists() else None
