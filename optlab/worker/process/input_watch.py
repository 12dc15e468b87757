"""Seeing which files the user's code reads, lists and writes, through Python's audit events."""

import json
import mmap
import os
import re
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any, BinaryIO, ClassVar

import psutil

import optlab
from optlab.data.inputs import Accesses, stamp_of
from optlab.files import cache_folder
from optlab.targets import SAVED_SUFFIX, saved_sources

_READS = {"open": 0, "import": 1, "ctypes.dlopen": 0, "sqlite3.connect": 0}
_LISTINGS = {"os.listdir": 0, "os.scandir": 0}
_WRITES = {"os.mkdir": 0, "os.remove": 0, "os.rename": 1, "os.link": 1, "os.symlink": 1}
_EVENTS = _READS | _LISTINGS | _WRITES
"""The position of the path among each event's arguments. Only a compiled import has one."""
_CODE = re.compile(r"\.(py|pyd|dll|dylib|so[.\d]*)$")
_IMPORTER = ("importlib._bootstrap", "_frozen_importlib", "zipimport")
_MACHINERY = (
    *_IMPORTER,
    *("importlib.metadata", "importlib_metadata", "linecache", "mimetypes", "platform"),
    *("torch._dynamo", "torch._inductor", "triton.", "optlab.worker.train.checkpoint"),
)
"""Modules that read files for purposes of their own, whoever called them."""
_CALLERS = ("optlab.worker.train.", "optlab.targets")
"""Modules that call the workload's functions, which may be a library's."""
_SYSTEM = ("/proc/", "/sys/", "/dev/")


class InputWatch:
    """Processes that are forked meanwhile, such as a loader's, append to the same journal."""

    _active: ClassVar["InputWatch | None"] = None

    def __init__(self) -> None:
        self._journal: BinaryIO | None = None
        self._seen: set[tuple[str, str]] = set()
        self._noting = threading.local()
        self._earlier: dict[str, str] = {}
        self._found: dict[str, str] = {}

    @contextmanager
    def watching(self, home: str, options: Iterable[Any] = ()) -> Iterator[None]:
        """Paths are stored from `home`. Files that options name count, however they are read."""
        _install_hook()
        self._foreign = (f"{cache_folder()}{os.sep}", f"{Path(optlab.__file__).parent}{os.sep}")
        with tempfile.TemporaryFile("a+b", buffering=0) as journal:
            self._journal, self._home = journal, Path(home)
            self._open_at_start = _open_files()
            self._started_ns = os.fstat(journal.fileno()).st_ctime_ns  # by the files' own clock
            for value in options:
                if isinstance(value, str) and os.path.isabs(value) and os.path.isfile(value):
                    self._write("named", value)
            InputWatch._active = self
            try:
                yield
            finally:
                InputWatch._active = None
                self._found, self._journal = self.digests(), None

    def note_open_files(self) -> None:
        """Libraries such as h5py and Arrow raise no event, but keep their files open or mapped."""
        if self._journal is None:
            return
        for path in _open_files() - self._open_at_start:
            if not (_CODE.search(path) or self._is_foreign(path)) and os.path.isfile(path):
                self._write("named", path)

    def resume(self, digests: Mapping[str, str]) -> None:
        """Keep what the trial read before its checkpoint."""
        self._earlier = dict(digests)

    def digests(self) -> dict[str, str]:
        if self._journal is None:
            return self._found
        accesses = Accesses(self._started_ns)
        if size := os.fstat(self._journal.fileno()).st_size:
            # Mapped, because a loader's process that appends would move the shared file position.
            with mmap.mmap(self._journal.fileno(), size, access=mmap.ACCESS_READ) as lines:
                for line in lines[:].split(b"\n")[:-1]:
                    accesses.add(*json.loads(line))
        return self._earlier | accesses.digests(self._home)

    def note(self, event: str, args: tuple[Any, ...], frame: FrameType | None) -> None:
        named = args[_EVENTS[event]] or ("." if event in _LISTINGS else None)
        if named is None or isinstance(named, int) or getattr(self._noting, "busy", False):
            return
        if event in _WRITES and args[-1] != -1:  # relative to an open folder, as in rmtree
            return
        self._noting.busy = True
        try:
            with suppress(OSError, ValueError, TypeError):  # the user's own call must go on
                path = os.path.abspath(os.fsdecode(named))
                if event in _LISTINGS:
                    self._read("list", path, frame)
                    return
                flags = args[2] if event == "open" else os.O_WRONLY * (event in _WRITES)
                if flags & (os.O_WRONLY | os.O_RDWR) and ("write", path) not in self._seen:
                    self._write("write", path)
                if not flags & (os.O_WRONLY | os.O_TRUNC):
                    self._read("read", path, frame)
        finally:
            self._noting.busy = False

    def _read(self, kind: str, path: str, frame: FrameType | None) -> None:
        if kind == "read" and path.endswith(".pyc"):
            path = source_from_cache(path)
        if (kind, path) in self._seen or self._is_foreign(path):
            return
        if (kind == "list" or _CODE.search(path)) and _is_installed(path):
            return
        while kind == "read" and frame and _module(frame).startswith(_IMPORTER):
            frame = frame.f_back  # a module counts if whoever imports it does
        if _is_for_the_user(frame):
            self._write(kind, path)

    def _is_foreign(self, path: str) -> bool:
        system = f"{path}/".startswith(_SYSTEM) and not path.startswith("/dev/shm/")
        return system or path.startswith(self._foreign) or path.endswith(SAVED_SUFFIX)

    def _write(self, kind: str, path: str) -> None:
        self._seen.add((kind, path))
        state: Any = None
        with suppress(OSError):
            state = os.listdir(path) if kind == "list" else stamp_of(path)
        if self._journal:
            self._journal.write(json.dumps([kind, path, state]).encode() + b"\n")


@cache
def _install_hook() -> None:
    """An audit hook cannot be removed, so there is one, and it does little for other events."""
    import torch._dynamo.eval_frame

    note = torch.compiler.disable(InputWatch.note)

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in _EVENTS and (watch := InputWatch._active):
            note(watch, event, args, sys._getframe().f_back)

    torch._dynamo.eval_frame.skip_code(hook.__code__)
    sys.addaudithook(hook)


def _open_files() -> set[str]:
    files = psutil.Process().open_files()
    paths = {file.path for file in files if getattr(file, "mode", "r") == "r"}
    with suppress(OSError):  # only Linux has it
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
        paths.update(re.findall(r"^\S+ (?:r--.|rw-p) (?:\S+ ){3} *(/.*)$", maps, re.MULTILINE))
    return paths


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_for_the_user(frame: FrameType | None) -> bool:
    """Whether a call comes from the user's code or data, directly or through a library."""
    through_optlab = False
    while frame:
        module = _module(frame)
        if module.startswith("optlab."):
            if module.startswith(("optlab.worker.", *_CALLERS)):
                calls = module.startswith(_CALLERS) and not module.startswith(_MACHINERY)
                return calls and not through_optlab
            through_optlab = True  # such as a reference workload, whose data is in the cell's id
        elif frame.f_code.co_filename in saved_sources or not _is_library(frame.f_code.co_filename):
            return not module.startswith(("torch._dynamo", "torch._inductor"))  # generated code
        elif module.startswith(_MACHINERY):
            return False
        frame = frame.f_back
    return not through_optlab  # a library's own thread


@cache
def _is_library(file: str) -> bool:
    return file.startswith("<") or _is_installed(file)


def _is_installed(path: str) -> bool:
    return any(map(_holds_packages, (Path(path), *Path(path).parents)))


@cache
def _holds_packages(folder: Path) -> bool:
    if folder.name in ("site-packages", "dist-packages"):
        return True
    if str(folder) == sysconfig.get_path("stdlib"):
        return True
    return str(folder) in sys.path and any(folder.glob("*.dist-info"))
