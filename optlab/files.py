"""Finding, reading, hashing and writing files."""

import errno
import hashlib
import json
import os
import unicodedata
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optlab.errors import InputError

NOT_TEXT = (
    "is not UTF-8, UTF-16 or UTF-32 text. If it is compressed, unpack it; else save as UTF-8."
)


def cache_folder() -> Path:
    """The cache folder, for downloads, tokenized data and other files that can be rebuilt."""
    import platformdirs

    return Path(os.environ.get("OPTLAB_CACHE") or platformdirs.user_cache_dir("optlab"))


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """A text file in UTF-8, -16 or -32, without its byte-order mark and with Unix line ends."""
    try:
        with path.open("rb") as file:
            raw = file.read(-1 if max_bytes is None else max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if max_bytes is not None and len(raw) > max_bytes:
        raise InputError(f"{path}: is larger than the limit of {max_bytes:,} bytes")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: {NOT_TEXT}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's bytes."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None


def is_full_disk(error: BaseException | None) -> bool:
    """Whether an error, or any error in its chain, was caused by a full disk or quota."""
    full, seen = (errno.ENOSPC, errno.EDQUOT), set()
    while error is not None and id(error) not in seen:
        # Compilers and native libraries pass on only the message, without the errno.
        if any(os.strerror(number) in str(error) for number in full):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, and atomically rename it to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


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
