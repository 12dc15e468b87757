"""The disk cache of prepared data and of large files' hashes."""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from optlab.errors import InputError
from optlab.files import cache_folder, file_digest, replacing, write_text

_VERSION = 1
"""Part of every key, so a release that prepares data differently never reads older entries."""
_LARGE_BYTES = 1 << 21
_MIN_AGE_SECONDS = 2

Facts = dict[str, Any]


def key_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def prepared(key: Any, write: Callable[[Path], Facts]) -> tuple[Path, Facts]:
    """The cached file for a key and its metadata. On a miss, `write` creates both.

    Concurrent processes wait for the first one. A corrupt entry is rebuilt.
    """
    path = cache_folder() / "prepared" / f"{key_of([_VERSION, key])}.bin"
    if (facts := _read_metadata(path)) is not None:
        return path, facts
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if (facts := _read_metadata(path)) is None:
                with replacing(path) as temporary:
                    temporary.touch()
                    facts = write(temporary)
                entry = {"bytes": path.stat().st_size, "facts": facts}
                write_text(path.with_suffix(".json"), json.dumps(entry))
    except OSError as error:
        raise unwritable(error) from None
    return path, facts


def unwritable(error: OSError) -> InputError:
    return InputError(
        f"{cache_folder()}: the cache cannot be written: {error.strerror or error}. "
        "Set OPTLAB_CACHE to a folder that can."
    )


def _read_metadata(path: Path) -> Facts | None:
    try:
        entry = json.loads(path.with_suffix(".json").read_bytes())
        return dict(entry["facts"]) if path.stat().st_size == entry["bytes"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def cached_digest(path: Path, digest: Callable[[Path], str] = file_digest) -> str:
    """A file's hash. For a large file it is cached by size and modification time."""
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    # A file written just now can change again within the same tick of the file system's clock.
    if status.st_size < _LARGE_BYTES or time.time() - status.st_mtime < _MIN_AGE_SECONDS:
        return digest(path)
    stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = cache_folder() / "digests" / key_of([str(path.resolve()), digest.__name__, stamp])
    with suppress(OSError, ValueError):
        if len(known := note.read_text("ascii")) == 64:
            return known
    found = digest(path)
    with suppress(OSError):
        write_text(note, found)
    return found
