"""What the user's own code read in a trial, and whether any of it has changed since.

A result's `inputs` map each path, from the workload's folder, to one of these:

- a file's digest, or `absent` for one that could not be opened;
- `listing <digest> <patterns>`: a folder's names, without those that the trial writes;
- `files <digest>`: the sizes and times of the many files that match the path, a pattern.
"""

import glob
import hashlib
import json
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from optlab.data.cache import cached_digest, key_of
from optlab.errors import InputError

_MOST_DIGESTS = 1000
_FEWEST_IN_A_PATTERN = 20
_ABSENT = "absent"
_EDITED = "edited during the trial"
_NO_DATA = frozenset({"__pycache__", ".git", ".ipynb_checkpoints", ".DS_Store"})

_DECIDING = ("catalog", "data", "nn", "optim", "schema", "worker", "workloads", "injection.py")
"""The parts of optlab that run in a trial. What the others decide is in the trial's id."""

Stamp = list[int] | None


@cache
def source_digest(package: Path = Path(__file__).parents[1]) -> str:
    """Of optlab's code that can decide a result. In a checkout it changes under one version."""
    paths = (x for part in _DECIDING for x in (package / part, *(package / part).rglob("*")))
    names = (x.relative_to(package).as_posix() for x in paths if x.suffix in (".py", ".c", ".h"))
    code = sorted(name for name in names if not name.startswith("worker/estimate/"))
    return key_of([(name, _code_digest(package / name)) for name in code])


def stamp_of(path: str | Path) -> Stamp:
    """A regular file's size, and the times of its last write and of its last change."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None


class Accesses:
    """Each path as it was when the trial first read, listed or wrote it, or an option named it."""

    def __init__(self, started_ns: int) -> None:
        self._started_ns = started_ns
        self._first: dict[str, dict[Path, Any]] = defaultdict(dict)

    def add(self, kind: str, path: str, state: Any) -> None:
        self._first[kind].setdefault(Path(path), state)

    def digests(self, home: Path) -> dict[str, str]:
        """What the trial changed itself, such as a log or a cache, is left out."""
        stamps = self._first["named"] | self._first["read"]
        outputs = {
            path for path in (*stamps, *self._first["write"]) if self._is_output(path, stamps)
        }
        files, found = [], {}
        for path in stamps.keys() - outputs:
            if _content(stamp_of(path)) != _content(stamps[path]):
                found[path] = _EDITED
            elif stamps[path]:
                files.append(path)
            elif not os.path.lexists(path):
                found[path] = _ABSENT
        found |= _listings(self._first["list"], files, outputs)
        found |= _file_digests(files, outputs)
        return dict(sorted((_name(path, home), digest) for path, digest in found.items()))

    def _is_output(self, path: Path, stamps: dict[Path, Stamp]) -> bool:
        now = stamp_of(path)
        if path in self._first["write"]:
            before = self._first["write"][path]
            return before is None or before != now or path not in stamps
        # A library can write without an audit event, as torch.save does.
        if (first := stamps[path]) is None:
            return now is not None
        if path not in self._first["read"]:
            return _content(first) != _content(now)
        return first[2] > self._started_ns


def changed(
    digests: Mapping[str, str], folders: Sequence[str], known: dict[Any, bool] | None = None
) -> str | None:
    """The first input that is no longer as recorded. `known` keeps answers between calls."""
    known = {} if known is None else known
    for name, digest in digests.items():
        if (key := (folders[0], name, digest)) not in known:
            known[key] = _differs(folders[0], name, digest)
        if known[key]:
            return name
    return None


def ignored_names(digest: str) -> str:
    """Two digests of one listing can be compared only if this is equal."""
    return digest.split(" ", 2)[-1] if digest.startswith("listing ") else ""


def _differs(home: str, name: str, recorded: str) -> bool:
    path = Path(os.path.normpath(os.path.join(home, _unescaped(name))))
    kind = recorded.partition(" ")[0]
    if kind == _ABSENT:
        return os.path.exists(path)
    anchor = _fixed_part(path) if kind == "files" else path
    if not anchor.exists():
        # With its folder gone too, it was on another machine, such as a node's own disk.
        return anchor.is_relative_to(home) or anchor.parent.exists()
    try:
        if kind == "listing":
            return _listing(path, os.listdir(path), json.loads(ignored_names(recorded))) != recorded
        return (_pattern_digest if kind == "files" else _digest)(path) != recorded
    except (OSError, InputError, ValueError):
        return True


def _name(path: Path, home: Path) -> str:
    """Relative if it is near enough to be moved with the project."""
    name = os.path.relpath(path, home) if path.is_relative_to(home.parent) else str(path)
    return re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) & 255:x}", name)


def _unescaped(name: str) -> str:
    """A file's name need not be UTF-8, and JSON must be."""
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda byte: chr(0xDC00 | int(byte[1], 16)), name)


def _content(stamp: Stamp) -> Stamp:
    return stamp and stamp[:2]


def _digest(path: Path) -> str:
    return _code_digest(path) if path.suffix == ".py" else cached_digest(path)


def _code_digest(path: Path) -> str:
    try:  # line ends change nothing in code
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    except OSError:
        return _ABSENT


def _grouped(paths: Iterable[Path], key: Callable[[Path], Path]) -> dict[Path, list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[key(path)].append(path)
    return groups


def _file_digests(files: list[Path], outputs: set[Path]) -> dict[Path, str]:
    """A dataset of very many files is known by patterns, such as `images/*/*.jpg`."""
    found = {}
    for depth in (3, 2, 1) if len(files) > _MOST_DIGESTS else ():
        groups = _grouped(files, lambda path, depth=depth: _pattern(path, depth))  # type: ignore[misc]
        taken = {_pattern(path, depth) for path in outputs}
        for pattern, members in list(groups.items()):
            branches = {path.parts[len(pattern.parts) - depth] for path in members[:5000]}
            if len(branches) >= _FEWEST_IN_A_PATTERN and pattern not in taken:
                found[pattern] = _pattern_digest(pattern)
                del groups[pattern]
        files = [path for members in groups.values() for path in members]
    for path in files:
        with suppress(InputError):
            found[path] = _digest(path)
    return found


def _pattern(path: Path, depth: int) -> Path:
    if len(path.parents) <= depth:
        return path
    return path.parents[depth - 1].joinpath(*["*"] * (depth - 1), f"*{path.suffix}")


def _fixed_part(pattern: Path) -> Path:
    return next(folder for folder in pattern.parents if folder.name != "*")


def _pattern_digest(pattern: Path) -> str:
    folder = _fixed_part(pattern)
    names = glob.glob(str(pattern.relative_to(folder)), root_dir=folder, include_hidden=True)
    stamps = ((name, _content(stamp_of(f"{folder}/{name}"))) for name in sorted(names))
    return f"files {key_of([each for each in stamps if each[1]])}"


def _listings(
    listed: dict[Path, list[str] | None], files: list[Path], outputs: set[Path]
) -> dict[Path, str]:
    read, written = (_grouped(paths, lambda path: path.parent) for paths in (files, outputs))
    found = {}
    for folder, names in listed.items():
        if folder in outputs or any(map(_holds_no_data, (folder, *folder.parents))):
            continue
        try:
            now = os.listdir(folder)
        except OSError:
            if names is None and not os.path.lexists(folder):
                found[folder] = _ABSENT
            continue
        # A new name of a kind that it does not read there was written by a library of the trial's.
        kinds = {Path(each).suffix for each in read.get(folder) or names or now}
        own = {name for name in {*now} - {*(names or ())} if Path(name).suffix not in kinds}
        own |= {path.name for path in written.get(folder, ())}
        patterns = sorted({*_output_patterns(own, kinds if folder in read else None)})
        found[folder] = _listing(folder, names or [], patterns)
    return found


def _output_patterns(names: set[str], kinds_read: set[str] | None) -> Iterator[str]:
    """The next trial's output may have another seed or time in its name."""
    for name in names:
        suffix = Path(name).suffix
        if suffix and kinds_read and suffix not in kinds_read:
            yield f"*{glob.escape(suffix)}"
        else:
            numbered = re.sub(r"[0-9a-f-]*[0-9][0-9a-f-]*", "*", glob.escape(name))
            yield glob.escape(name) if numbered.startswith("*") else numbered


def _listing(folder: Path, names: list[str], patterns: list[str]) -> str:
    kept = (name for name in names if not any(fnmatchcase(name, each) for each in patterns))
    data = sorted(name for name in kept if not _holds_no_data(folder / name))
    return f"listing {key_of(data)} {json.dumps(patterns)}"


def _holds_no_data(path: Path) -> bool:
    """Python's and git's own folders, and those of optlab's results."""
    return path.name in _NO_DATA or all(os.path.isdir(path / x) for x in ("trials", "runs"))
