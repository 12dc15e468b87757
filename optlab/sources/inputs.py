"""The files that a user's own workload reads, which show only when it runs.

A result keeps their digests, by path from the workload's folder, and no longer stands once one of
them has changed.
"""

import builtins
import io
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from optlab.errors import InputError
from optlab.files import cache_folder
from optlab.sources.cache import remembered_digest

_MOST_FILES = 1000
_CODE = (".py", ".pyc")


class InputWatch:
    def __init__(self) -> None:
        self._home = Path()
        self._stamps: dict[Path, tuple[int, int]] = {}
        self._only_read: dict[Path, bool] = {}

    @contextmanager
    def watching(self, folders: Sequence[str], options: Iterable[Any]) -> Iterator[None]:
        """Note the files that options name, and those in the folders that Python opens."""
        self._home = Path(folders[0])
        foreign = (Path(sys.prefix), Path(sys.base_prefix), cache_folder())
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
        ):
            yield

    def digests(self) -> dict[str, str]:
        """A file that changed during the trial is its output, such as a log, and is left out.

        Unless the workload only read it: then someone edited it, and no digest will match.
        """
        found = {}
        for path, stamp in list(self._stamps.items()):
            name = os.path.relpath(path, self._home)
            if _stamp(path) == stamp:
                with suppress(InputError):
                    found[name] = remembered_digest(path)
            elif self._only_read.get(path):
                found[name] = "edited during the trial"
        return found

    def _note(self, path: Path) -> None:
        if len(self._stamps) < _MOST_FILES and (stamp := _stamp(path)):
            self._stamps.setdefault(path, stamp)


def have_changed(digests: Mapping[str, str], folders: Sequence[str]) -> bool:
    """A file that is gone does not count: its results may have been copied to another machine."""
    paths = {name: Path(folders[0], name) for name in digests}
    return any(
        _stamp(path) and remembered_digest(path) != digests[name] for name, path in paths.items()
    )


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        if path.is_file():
            return path.stat().st_size, path.stat().st_mtime_ns
    return None
