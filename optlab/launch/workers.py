"""The parent's side of the fork server."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Self

from pydantic import TypeAdapter

from optlab.catalog.host import Host
from optlab.errors import InputError
from optlab.schema.trial import Choice

# Not multiprocessing's own fork server, which imports the caller's script again in every child.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from optlab.worker.process.server import serve; serve(*map(json.loads, sys.argv[2:]))"
)


def describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}"


class ServerDiedError(InputError):
    def __init__(self, exit_code: int, output: str) -> None:
        last = output.strip().splitlines()[-1:] or [f"it {describe_exit(exit_code)}"]
        super().__init__(f"The process that starts trials ended: {last[0]}. Try `optlab doctor`.")
        self.exit_code = exit_code


class Workers:
    """Runs one job at a time, each in fresh processes. The server starts with the first job.

    With `trials=False` it starts sooner, and each trial would have more to import.
    """

    def __init__(self, environment: Mapping[str, str] | None = None, trials: bool = True) -> None:
        self.stopped = False
        self._trials = trials
        self._environment = dict(environment or {})
        self._sending = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._started: list[dict[str, Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self,
        target: str,
        payload: dict[str, Any],
        *,
        timeout: float | None = None,
        ranks: int = 1,
        progress: Callable[[dict[str, Any]], None] = lambda progress: None,
    ) -> dict[str, Any]:
        """Call `target(job)` in each rank, and return the supervisor's report of how it ended."""
        command = {"target": target, "payload": payload, "timeout": timeout, "ranks": ranks}
        try:
            with self._sending:
                if self.stopped:
                    raise KeyboardInterrupt
                if self._process is not None and self._process.poll() is not None:
                    self.close()  # it was killed between jobs, so restart it
                self.start()
                self._send(command)
            try:
                return self._wait(progress)
            except KeyboardInterrupt:
                # The trial may save a checkpoint. A second interrupt does not wait for it.
                self.interrupt()
                try:
                    self._wait(progress)
                except KeyboardInterrupt:
                    self.interrupt()
                raise
        except EOFError:
            assert self._process is not None
            exit_code = self._process.wait()
            self._output.seek(0)
            error = ServerDiedError(exit_code, self._output.read().decode(errors="replace"))
            self.close()
            raise error from None

    def call(
        self, target: str, payload: dict[str, Any], timeout: float | None = None
    ) -> dict[str, Any]:
        """Run a job that is expected to succeed, and return its result."""
        ended = self.run(target, payload, timeout=timeout)
        if ended["stopped"] == "timeout":
            raise InputError(f"A worker gave no answer within train.timeout, {timeout:g} s.")
        if ended["stopped"]:
            raise KeyboardInterrupt
        [answer] = ended["ranks"]
        if "input_error" in answer:
            raise InputError(answer["input_error"])
        if "error" in answer or "exit_code" in answer:
            cause = (
                answer.get("error") or f"it {describe_exit(answer['exit_code'])}\n{ended['log']}"
            )
            raise InputError(f"A worker failed: {cause.strip()}")
        return answer

    def host(self, device: str) -> Host:
        answer = self.call("optlab.worker.process.jobs:host", {"device": device})
        return TypeAdapter(Host).validate_python(answer["host"])

    def backends(self, imports: Sequence[Choice], timeout: float | None = None) -> list[str]:
        """Dynamo's backends, once the users' code among `imports` is loaded."""
        code = [choice.model_dump() for choice in imports if choice.target]
        return self.call("optlab.worker.process.jobs:backends", {"imports": code}, timeout)[
            "backends"
        ]

    def interrupt(self) -> None:
        """Ask the running job to stop. A second call kills it. Thread-safe."""
        with self._sending:
            if self._process is not None:
                self._send({"stop": True})

    def stop(self) -> None:
        """Interrupt the running job from another thread, and start no more."""
        with self._sending:
            self.stopped = True
            self.interrupt()

    def kill(self) -> None:
        """As `stop`, but at once, and also while the server is still starting."""
        with self._sending:
            self.stopped = True
            if self._process is not None:
                self._process.kill()

    def close(self) -> None:
        """The server ends when its command pipe closes, as it does if this process is killed."""
        with self._sending:
            process, self._process = self._process, None
        if process is None:
            return
        self._commands.close()
        self._events.close()
        if process.wait():
            # The server could not clean up after its job. Each rank leads a process group.
            for started in self._started:
                with suppress(OSError):
                    os.killpg(started["started"], signal.SIGKILL)
                shutil.rmtree(started["scratch"], ignore_errors=True)
        self._started.clear()
        self._output.close()

    def start(self) -> None:
        """Start the server early, so that it imports torch while the caller does other work."""
        if self._process is not None:
            return
        if os.name != "posix":
            raise InputError("Running trials needs Linux or macOS. On Windows, use WSL.")
        try:
            self._output = tempfile.TemporaryFile()  # noqa: SIM115
        except OSError as error:
            raise InputError(
                f"No temporary file can be made: {error.strerror}. Make room, or set TMPDIR."
            ) from None
        their_commands, commands = os.pipe()
        events, their_events = os.pipe()
        self._commands = Connection(commands, readable=False)
        self._events = Connection(events, writable=False)
        path = [os.path.abspath(folder) for folder in sys.path]
        arguments = map(json.dumps, (path, their_commands, their_events, self._trials))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _BOOT, *arguments],
            env=os.environ | self._environment,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=(their_commands, their_events),
            start_new_session=True,  # Ctrl-C reaches this process alone, which stops the rest
        )
        os.close(their_commands)
        os.close(their_events)

    def _send(self, command: dict[str, Any]) -> None:
        with suppress(BrokenPipeError):  # the server is gone, which the next event shows
            self._commands.send_bytes(json.dumps(command).encode())

    def _receive(self) -> dict[str, Any]:
        try:
            return json.loads(self._events.recv_bytes())
        except OSError:  # the server died partway through a message
            raise EOFError from None

    def _wait(self, progress: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
        while "ended" not in (event := self._receive()):
            if "started" in event:
                self._started.append(event)
            else:
                progress(event["progress"])
        self._started.clear()
        return event["ended"]
