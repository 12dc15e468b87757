"""Reading a stored file of any released format. Nothing in a file is ever run."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from optlab.errors import InputError
from optlab.files import read_text
from optlab.schema.result import FORMAT, from_format_1

File = TypeVar("File", bound=BaseModel)

MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: from_format_1}
"""For each earlier format, the function that turns one of its files into the next format."""


class DamagedFileError(InputError):
    pass


class NewerFormatError(InputError):
    pass


def read_stored(path: Path, kind: type[File]) -> File:
    try:
        stored = json.loads(read_text(path))
    except InputError as error:
        raise DamagedFileError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{path}: is not valid JSON ({error})") from None
    version = stored.get("format") if isinstance(stored, dict) else None
    if not isinstance(version, int) or version < 1:
        raise DamagedFileError(f"{path}: has no format number, so optlab did not write it")
    if version > FORMAT:
        raise NewerFormatError(
            f"{path}: has format {version}, and this optlab reads up to {FORMAT}. Upgrade optlab."
        )
    for older in range(version, FORMAT):
        stored = MIGRATIONS[older](stored) | {"format": older + 1}
    try:
        return kind.model_validate(stored)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        raise DamagedFileError(f"{path}: {key}: {fault['msg']}") from None
