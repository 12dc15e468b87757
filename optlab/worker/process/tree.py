"""Process-tree cleanup, so that no descendant of the server outlives its job."""

import ctypes
import os
import signal
import sys
from collections.abc import Collection
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SWEEPS = 5
_SECONDS_TO_DIE = 1.0


def die_with(parent: int) -> None:
    """Have the kernel kill this process when its parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it has ended already
        os.kill(os.getpid(), signal.SIGKILL)


def adopt_orphans() -> None:
    """Keep as this process's children the daemons of a job, and what a crashed job leaves."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants(but: Collection[int | None]) -> list[psutil.Process]:
    found = [each for each in psutil.Process().children(recursive=True) if each.pid not in but]
    for each in found:
        with suppress(psutil.Error):
            each.kill()
    return found


def reap_descendants(but: Collection[int | None]) -> None:
    """Kill several times over, since one may fork as it is found. One that is stuck is left."""
    for _ in range(_SWEEPS):
        if not (found := kill_descendants(but)):
            return
        psutil.wait_procs(found, _SECONDS_TO_DIE)
