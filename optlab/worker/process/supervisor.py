"""Supervising the processes of one job: timeouts, output and cleanup."""

import json
import os
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from optlab.worker.process.child import STOP_SIGNALS, kill_descendants, reap_descendants, work

_LOG_BYTES = 8192
_STOP_SECONDS = 60.0
"""How long a process that was asked to stop may take to save its checkpoint."""
_PEER_SECONDS = 2.0
"""How long the other ranks may take to report after one has failed."""


@dataclass
class _Child:
    process: Any
    messages: Connection
    answer: dict[str, Any] | None = None
    died: bool = False

    @property
    def finished(self) -> bool:
        return self.answer is not None or self.died


class Supervisor:
    def __init__(
        self,
        context: Any,
        job: dict[str, Any],
        parent: tuple[Connection, Connection],
        emit: Callable[[dict[str, Any]], None],
    ) -> None:
        self._context, self._job, self._parent, self._emit = context, job, parent, emit
        self._children: list[_Child] = []
        self._finished: list[_Child] = []
        self._log = b""
        self._stopped: str | None = None
        self._deadline = time.monotonic() + job["timeout"] if job.get("timeout") else None
        self._final = False

    def run(self) -> dict[str, Any]:
        """How the job ended: the ranks' answers or exit codes in the order that they came."""
        killed_for_memory = _oom_kills()
        output, output_end = self._context.Pipe(duplex=False)
        with tempfile.TemporaryDirectory(prefix="optlab-", ignore_cleanup_errors=True) as scratch:
            try:
                for rank in range(self._job.get("ranks", 1)):
                    self._start(rank, scratch, output_end)
                self._watch(output)
            finally:
                self._end_all()
        for _ in range(64):  # bounded, in case an escaped process is still printing
            if output.poll():
                self._read_output(output)
        output.close()
        output_end.close()
        return {
            "ranks": [
                {"rank": self._children.index(child)}
                | ({"exit_code": child.process.exitcode} if child.answer is None else child.answer)
                for child in self._finished
            ],
            "stopped": self._stopped,
            "oom_killed": _oom_kills() > killed_for_memory,
            "log": self._log.decode(errors="replace"),
        }

    def _start(self, rank: int, scratch: str, output: Connection) -> None:
        messages, messages_end = self._context.Pipe(duplex=False)
        forks = self._context.get_start_method() == "fork"
        inherited = self._parent if forks else ()
        arguments = (self._job, rank, scratch, messages_end, output, inherited, os.getpid())
        process = self._context.Process(target=work, args=arguments)
        # A fork inherits the handlers that ignore these signals, so they must wait for `work`.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS if forks else ())
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        messages_end.close()
        self._children.append(_Child(process, messages))
        self._emit({"started": process.pid, "scratch": scratch})

    def _watch(self, output: Connection) -> None:
        commands: list[Connection] = [self._parent[0]]
        while running := [child for child in self._children if not child.finished]:
            # A process's own children can keep its pipes open after it dies, so poll as well.
            left = 0.5 if self._deadline is None else min(0.5, self._deadline - time.monotonic())
            ready = wait([output, *commands, *(child.messages for child in running)], max(0, left))
            if output in ready:
                self._read_output(output)
            if commands and commands[0] in ready:
                try:
                    commands[0].recv_bytes()
                except EOFError:
                    commands = []
                    self._stop("interrupt")
                else:
                    self._stop("interrupt", at_once=self._stopped is not None)
            for child in running:
                self._read_messages(child)
            if self._deadline is not None and time.monotonic() >= self._deadline:
                if self._final:
                    return
                self._stop("timeout")

    def _read_output(self, output: Connection) -> None:
        self._log = (self._log + os.read(output.fileno(), 1 << 16))[-_LOG_BYTES:]

    def _read_messages(self, child: _Child) -> None:
        alive = child.process.is_alive()
        try:
            while child.answer is None and child.messages.poll():
                message = json.loads(child.messages.recv_bytes())
                if message.get("progress") == {"saving": True}:
                    if self._stopped == "timeout":
                        self._deadline = time.monotonic() + _STOP_SECONDS
                elif "progress" in message:
                    self._emit(message)
                else:
                    child.answer = message
        except (EOFError, OSError):
            child.process.join(_PEER_SECONDS)
            alive = False
        child.died = child.answer is None and not alive
        if child.finished:
            self._finished.append(child)
            # Ranks that were asked to stop all fail, and each needs its time to save.
            if child.answer is None or (child.answer.get("failed") and not self._stopped):
                self._end_within(_PEER_SECONDS)

    def _stop(self, why: str, at_once: bool = False) -> None:
        if self._stopped is None:
            self._stopped = why
            for child in self._children:
                child.process.terminate()
        self._end_within(0.0 if at_once else _STOP_SECONDS if why == "interrupt" else 5.0)

    def _end_within(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        if not self._final or self._deadline is None or deadline < self._deadline:
            self._deadline = deadline
        self._final = True

    def _end_all(self) -> None:
        """Kill each process's group, and any descendant that has left it."""
        # Spawning starts this helper of multiprocessing's, which lasts as long as the server.
        tracker = getattr(resource_tracker._resource_tracker, "_pid", None)
        spared = [tracker, *(child.process.pid for child in self._children)]
        kill_descendants(spared)  # first, as only Linux can find them once their parents are gone
        for child in self._children:
            with suppress(OSError):
                os.killpg(child.process.pid, signal.SIGKILL)
            child.process.kill()
            child.process.join()
            child.messages.close()
        reap_descendants(spared)


def _oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory."""
    with suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0
