"""The life of one job's process."""

import faulthandler
import json
import os
import signal
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from optlab.errors import InputError
from optlab.targets import load_target
from optlab.worker.process.tree import die_with

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


@dataclass(frozen=True)
class Job:
    """What a job's function is given. It returns a mapping of JSON values."""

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
    die_with(server)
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
