"""Finding or building the C library.

`setup.py` runs this file on its own to learn the sources and flags, so at the top it imports only
the standard library.
"""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCES = sorted(FOLDER.glob("*.c"))
HEADERS = sorted(FOLDER.glob("*.h"))
# The compiler may not fuse multiply-adds itself: results would differ between processors.
FLAGS = [
    "-O2",
    "-ftree-vectorize",
    "-g0",
    "-std=gnu11",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
]
LINK_FLAGS = ["-pthread", "-lm"]


class BuildError(RuntimeError):
    """The C library is neither installed nor buildable here."""


def fingerprint() -> int:
    """A number that changes with the sources and flags."""
    digest = hashlib.sha256(" ".join(FLAGS).encode())
    for path in SOURCES + HEADERS:
        digest.update(path.read_bytes())
    return int(digest.hexdigest()[:15], 16)


def compile_flags() -> list[str]:
    return [*FLAGS, f"-DOPTLAB_FINGERPRINT={fingerprint()}ULL"]


def cache_folder() -> Path:
    from optlab import files

    return files.cache_folder() / "kernels"


def find_compiler() -> list[str]:
    named = shlex.split(os.environ.get("CC", ""))
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CC names {named[0]!r}, which was not found" if named else "no C compiler was found"
    raise BuildError(f"{missing}; install GCC or Clang, or point CC at one")


def compile_library(target: Path) -> None:
    """Build next to `target` and rename, so that no process loads a partial library."""
    compiler = find_compiler()
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        built = Path(scratch) / target.name
        arguments = [*compile_flags(), "-shared", "-fPIC", *SOURCES, "-o", built, *LINK_FLAGS]
        done = subprocess.run([*compiler, *map(str, arguments)], capture_output=True, text=True)
        if done.returncode or not built.is_file():
            raise BuildError(f"{compiler[0]} could not build the kernels: {done.stderr[-1000:]}")
        built.replace(target)


def _open(path: Path) -> ctypes.CDLL | None:
    """The library at `path`, unless it is missing, damaged or built from other sources."""
    try:
        library = ctypes.CDLL(str(path))
        library.optlab_fingerprint.restype = ctypes.c_uint64
    except (OSError, AttributeError):
        return None
    return library if library.optlab_fingerprint() == fingerprint() else None


def _build_in(folder: Path) -> ctypes.CDLL:
    from filelock import FileLock

    target = folder / f"{sys.platform}-{platform.machine()}-{fingerprint():015x}.so"
    if library := _open(target):
        return library
    find_compiler()
    folder.mkdir(parents=True, exist_ok=True)
    # The ranks of one job start together, and one build serves them all.
    with FileLock(target.with_suffix(".lock")):
        if library := _open(target):
            return library
        compile_library(target)
    if library := _open(target):
        return library
    raise OSError(f"{target} was built but cannot be loaded")


def find_library() -> ctypes.CDLL:
    """The library built at install time, else the cached one, else a new one."""
    for path in sorted(FOLDER.glob("_kernels*.so")):
        if library := _open(path):
            return library
    try:
        return _build_in(cache_folder())
    except (OSError, ImportError):
        # A read-only home is common on clusters, and an install beside torch alone has no
        # platformdirs. A loaded library outlives its file.
        pass
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return _build_in(Path(scratch))
    except OSError as error:
        raise BuildError(
            f"{error}; set OPTLAB_CACHE to a writable folder that is not mounted noexec"
        ) from None


@functools.cache
def library_or_reason() -> ctypes.CDLL | str:
    """`find_library`, tried once in a process."""
    try:
        return find_library()
    except BuildError as error:
        return str(error)
