"""A job's process: its entry point, and process-tree cleanup so that no descendant outlives it."""

import ctypes
import faulthandler
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from optlab.errors import InputError
from optlab.targets import load_target

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SWEEPS = 5
_SECONDS_TO_DIE = 1.0


@dataclass(frozen=True)
class Job:
    """The argument of a job's function, which returns a mapping of JSON values."""

    payload: dict[str, Any]
    rank: int
    ranks: int
    scratch: Path
    progress: Callable[[dict[str, Any]], None]


def work(
    command: dict[str, Any],
    rank: int,
    scratch: str,
    messages: Connection,
    output: Connection,
    inherited: tuple[Connection, ...],
    server: int,
) -> None:
    os.setsid()
    die_with_parent(server)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # As a KeyboardInterrupt it would save nothing, and look like the trial's own failure.
    signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGTERM))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    for connection in inherited:
        connection.close()
    os.dup2(output.fileno(), 1)
    os.dup2(output.fileno(), 2)
    faulthandler.enable(2, all_threads=False)

    def send(message: dict[str, Any]) -> None:
        messages.send_bytes(json.dumps(message).encode())

    job = Job(
        payload=command["payload"],
        rank=rank,
        ranks=command.get("ranks", 1),
        scratch=Path(scratch),
        progress=lambda progress: send({"progress": progress}),
    )
    try:
        answer = load_target(command["target"])(job)
    except InputError as error:
        answer = {"failed": True, "input_error": str(error)}
    except Exception as error:
        traceback.print_exc()
        answer = {"failed": True, "error": f"{type(error).__name__}: {error}"}
    send(answer)
    while True:
        signal.pause()  # the supervisor ends this process, after it has found its descendants


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when its parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it has ended already
        os.kill(os.getpid(), signal.SIGKILL)


def become_subreaper() -> None:
    """Become a subreaper, so that a job's daemons and orphans stay children of this process."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants(but: Collection[int | None]) -> list[psutil.Process]:
    found = [each for each in psutil.Process().children(recursive=True) if each.pid not in but]
    for each in found:
        with suppress(psutil.Error):
            each.kill()
    return found


def reap_descendants(but: Collection[int | None]) -> None:
    """Kill in several sweeps, since a process may fork meanwhile. Unkillable ones are left."""
    for _ in range(_SWEEPS):
        if not (found := kill_descendants(but)):
            return
        psutil.wait_procs(found, _SECONDS_TO_DIE)
