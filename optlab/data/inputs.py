"""The files that a user's own code reads or imports, which show only when it runs.

A result keeps their digests, by path from the workload's folder, and no longer stands once one of
them has changed.
"""

import builtins
import hashlib
import io
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

from optlab.data.cache import cached_digest
from optlab.errors import InputError
from optlab.files import cache_folder

_MOST_FILES = 1000
_CODE = (".py", ".pyc")
_NOT_FILES = (Path("/proc"), Path("/sys"), Path("/dev"))


class InputWatch:
    def __init__(self) -> None:
        self._home = Path()
        self._stamps: dict[Path, tuple[int, int]] = {}
        self._only_read: dict[Path, bool] = {}
        self._modules: dict[str, str] = {}

    @contextmanager
    def importing(self, folders: Sequence[str]) -> Iterator[None]:
        """Note the modules that are imported and not installed, however they were found."""
        before = set(sys.modules)
        try:
            yield
        finally:
            for name in sorted(sys.modules.keys() - before) if folders else ():
                if path := _own_source(name):
                    with suppress(InputError):
                        self._modules[os.path.relpath(path, folders[0])] = _digest(path)

    @contextmanager
    def watching(self, folders: Sequence[str], options: Iterable[Any]) -> Iterator[None]:
        """Note the files that options name, and those in the folders that Python opens."""
        self._home = Path(folders[0])
        foreign = (Path(sys.prefix), Path(sys.base_prefix), cache_folder(), *_NOT_FILES)
        for value in options:
            if isinstance(value, str) and os.path.isabs(value):
                self._note(Path(value))
        plain_open = builtins.open

        def noting_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if isinstance(file, str | os.PathLike):
                path = Path(os.fsdecode(file)).absolute()
                own = any(map(path.is_relative_to, folders)) and path.suffix not in _CODE
                if own and not any(map(path.is_relative_to, foreign)):
                    self._note(path)
                if path in self._stamps:
                    reads = not set(mode) & set("wax+")
                    self._only_read[path] = reads and self._only_read.get(path, True)
            return plain_open(file, mode, *args, **kwargs)

        # Not an audit hook, which could not be removed and would slow the timed steps.
        with (
            mock.patch.object(builtins, "open", noting_open),
            mock.patch.object(io, "open", noting_open),
            mock.patch.dict(_numpys_openers(), {None: noting_open}),
        ):
            yield

    def digests(self) -> dict[str, str]:
        """A file that changed during the trial is its output, such as a log, and is left out.

        Unless the workload only read it: then someone edited it, and no digest will match.
        """
        found = dict(self._modules)
        for path, stamp in list(self._stamps.items()):
            name = os.path.relpath(path, self._home)
            if _stamp(path) == stamp:
                with suppress(InputError):
                    found[name] = _digest(path)
            elif self._only_read.get(path):
                found[name] = "edited during the trial"
        return found

    def _note(self, path: Path) -> None:
        if len(self._stamps) < _MOST_FILES and (stamp := _stamp(path)):
            self._stamps.setdefault(path, stamp)


def have_changed(digests: Mapping[str, str], folders: Sequence[str]) -> bool:
    """A file that is gone does not count: its results may have been copied to another machine."""
    paths = {name: Path(folders[0], name) for name in digests}
    return any(_stamp(path) and _digest(path) != digests[name] for name, path in paths.items())


def _digest(path: Path) -> str:
    if path.suffix == ".py":
        with suppress(OSError):  # line ends change nothing in code
            return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    return cached_digest(path)


def _own_source(module: str) -> Path | None:
    # Not getattr, which makes a lazy module load. torch generates modules as it goes.
    file = getattr(sys.modules[module], "__dict__", {}).get("__file__")
    if not isinstance(file, str) or module.startswith(("optlab.", "torch.", "_remote_module")):
        return None
    path = Path(os.path.abspath(file))
    library = Path(sysconfig.get_path("stdlib"))
    if path.is_relative_to(library) or any(map(_holds_packages, path.parents)):
        return None
    return None if path.is_relative_to(cache_folder()) else path


@cache
def _holds_packages(folder: Path) -> bool:
    installed = folder.name in ("site-packages", "dist-packages")
    return installed or (str(folder) in sys.path and any(folder.glob("*.dist-info")))


def _numpys_openers() -> dict[Any, Any]:
    """`loadtxt` and `genfromtxt` call the `open` that NumPy saw when it was imported."""
    openers = getattr(sys.modules.get("numpy.lib._datasource"), "_file_openers", None)
    if openers is not None:
        # This adds those for .gz and the like, once. Added under the patch, they would go with it.
        openers.keys()
    return getattr(openers, "_file_openers", {})


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        if path.is_file():
            return path.stat().st_size, path.stat().st_mtime_ns
    return None
