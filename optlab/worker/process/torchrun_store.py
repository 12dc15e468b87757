"""Jobs that pass messages between the processes of a torchrun, through its agent's store."""

import json
import os
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from optlab.errors import ABANDONED
from optlab.worker.process.child import Job

_FOREVER = timedelta(days=20)
_GRACE_SECONDS = 2.0


def connect(prefix: str = "") -> dist.Store:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, port, is_master=False, timeout=timedelta(minutes=5))
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"optlab/{restarts}/{prefix}", store)


def put(job: Job) -> dict[str, Any]:
    store = connect()
    for key, value in job.payload.items():
        store.set(key, json.dumps(value))
    store.check(list(job.payload))  # a round trip, so that all has arrived when this process ends
    return {}


def get(job: Job) -> dict[str, Any]:
    """The values of `keys`, waiting for up to `seconds`. Those that never come are None."""
    store, keys, seconds = connect(), job.payload["keys"], job.payload["seconds"]
    with suppress(dist.DistStoreError):
        store.wait(keys, timedelta(seconds=seconds) if seconds else _FOREVER)
    return {"values": [json.loads(store.get(key)) if store.check([key]) else None for key in keys]}


def exit_when_set(key: str) -> None:
    """Exit once another rank has failed, since a collective would hang until its timeout."""

    def watch() -> None:
        with suppress(dist.DistError):
            connect().wait([key], _FOREVER)
        time.sleep(_GRACE_SECONDS)
        os._exit(ABANDONED)

    threading.Thread(target=watch, daemon=True).start()
