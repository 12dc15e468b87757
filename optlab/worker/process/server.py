"""The fork server: it imports torch once, and gives every job fresh processes.

It exchanges JSON with its parent over two pipes. It never touches a device,
because a child that is forked after CUDA starts cannot use it.
"""

import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from optlab.worker.process.child import STOP_SIGNALS, become_subreaper
from optlab.worker.process.supervisor import Supervisor

_FOR_ALL = ("torch", "optlab.worker.process.jobs")
_FOR_TRIALS = (
    "torch._dynamo",
    "torch.distributed.tensor",
    "torch.profiler",
    "torch._inductor.config",
    "optlab.worker.train.checkpoint",
    "optlab.worker.treatments.precision",
    "optlab.worker.treatments.optimizer",
)


def serve(commands_fd: int, events_fd: int, trials: bool) -> None:
    commands = Connection(commands_fd, writable=False)
    events = Connection(events_fd, readable=False)
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    # A scheduler signals every process of a job. The parent and the trial act on it; this one
    # must outlive them to clean up.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    become_subreaper()
    context = multiprocessing.get_context("fork" if _preload(trials) else "spawn")

    def emit(event: dict[str, Any]) -> None:
        with suppress(OSError):  # the parent is gone, which the closed command pipe also shows
            events.send_bytes(json.dumps(event).encode())

    while True:
        try:
            command = json.loads(commands.recv_bytes())
        except EOFError:
            os._exit(0)  # an orderly exit would spend a second unloading torch
        if "target" in command:
            emit({"ended": Supervisor(context, command, (commands, events), emit).run()})


def _preload(trials: bool) -> bool:
    """Import what every job needs. False if it is not safe to fork."""
    if sys.platform != "linux":
        return False
    gc.disable()  # imports make little garbage, and looking for it takes a third of their time
    for name in _FOR_ALL + _FOR_TRIALS * trials:
        importlib.import_module(name)
    sys.modules["optlab.worker.process.host"].installed_packages()
    sys.modules["optlab.catalog.plugins"].installed()
    sys.modules["optlab.data.inputs"].source_digest()  # of the code as it was loaded
    gc.freeze()
    gc.enable()
    return not sys.modules["torch"].cuda.is_initialized()
