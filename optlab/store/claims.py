"""Claims, by which runs that share a folder keep out of each other's way."""

import errno
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from optlab.errors import InputError

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
# Without flock, newer filelocks would use a marker file, which outlives a killed run's node.
_OPTIONS: dict[str, Any] = (
    {"fallback_to_soft": False}
    if "fallback_to_soft" in inspect.signature(FileLock.__init__).parameters
    else {}
)


@contextmanager
def claim(
    folder: Path, name: str, warn: Callable[[str], None], *, wait: bool = False
) -> Iterator[bool]:
    """Whether this caller holds `name`, which it then does until the block ends.

    The claim is the kernel's lock on a file and not the file itself, so it ends with a process
    that is killed, and does not travel with a copy of the folder.
    """
    lock = FileLock(folder / ".claims" / f"{name}.lock", **_OPTIONS)
    held = True
    try:
        lock.acquire(timeout=-1 if wait else 0)
    except Timeout:
        held = False
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise InputError(f"{lock.lock_file}: cannot be locked: {error.strerror}") from None
        warn(f"{folder}: its file system has no locks, so runs that share it may repeat trials.")
    try:
        yield held
    finally:
        lock.release()
