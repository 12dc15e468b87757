"""Running under torchrun: rank 0 runs the suite, and the other ranks join its trials."""

import dataclasses
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from optlab.catalog.host import Host
from optlab.errors import ABANDONED, InputError, UnavailableError
from optlab.launch.options import LaunchOptions
from optlab.launch.workers import Workers

_STORE = "optlab.worker.process.torchrun_store"
_ANSWER_SECONDS = 120


def world_size() -> int:
    """How many processes torchrun started; 1 without it."""
    return int(os.environ.get("WORLD_SIZE", "1")) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def is_follower() -> bool:
    return world_size() > 1 and os.environ["RANK"] != "0"


def open_workers(options: LaunchOptions) -> Workers:
    if world_size() == 1:
        return Workers()
    if options.slurm or options.devices is not None:
        raise InputError(
            "--devices and --launcher slurm start processes of their own. "
            "Leave them out, or run without torchrun."
        )
    return Leader()


def follow() -> None:
    """Join each trial that rank 0 announces, until it signals the end."""
    # torchrun ends a run with SIGTERM, and a trial may then want to save.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), _Member() as member:
        while (order := member.get([f"order/{member.round + 1}"])[0]) is not None:
            member.join_trial(order, lambda progress: None)


class _Member(Workers):
    def __init__(self) -> None:
        super().__init__()
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            raise InputError(
                "This torchrun shares no store with its processes. Use --standalone or "
                "--rdzv-backend c10d, and leave TORCH_DISABLE_SHARE_RDZV_TCP_STORE unset."
            )
        self.rank, self.round = int(os.environ["RANK"]), 0

    def put(self, values: dict[str, Any]) -> None:
        self.call(f"{_STORE}:put", values)

    def get(self, keys: list[str], seconds: float | None = None) -> list[Any]:
        return self.call(f"{_STORE}:get", {"keys": keys, "seconds": seconds})["values"]

    def join_trial(
        self, order: dict[str, Any], progress: Callable[[dict[str, Any]], None]
    ) -> dict[str, Any]:
        self.round += 1
        payload = order["payload"] | {"torchrun": self.round}
        ended = Workers.run(
            self, order["target"], payload, timeout=order["timeout"], progress=progress
        )
        ended["ranks"] = [
            answer | {"rank": self.rank}
            for answer in ended["ranks"]
            if answer.get("exit_code") != ABANDONED
        ]
        updates: dict[str, Any] = {f"answer/{self.round}/{self.rank}": ended} if self.rank else {}
        if not ended["ranks"] or any(x.get("failed") or "exit_code" in x for x in ended["ranks"]):
            updates[f"failed/{self.round}"] = True
        if updates:
            self.put(updates)
        return ended


class Leader(_Member):
    """Rank 0's workers. In a distributed job, each torchrun process starts one rank."""

    def run(
        self,
        target: str,
        payload: dict[str, Any],
        *,
        timeout: float | None = None,
        ranks: int = 1,
        progress: Callable[[dict[str, Any]], None] = lambda progress: None,
    ) -> dict[str, Any]:
        if ranks == 1:
            return super().run(target, payload, timeout=timeout, progress=progress)
        if ranks != (size := world_size()):
            raise UnavailableError(
                f"it has ranks: {ranks}, and torchrun started {size} processes. "
                f"Set ranks to {size}, or run it without torchrun."
            )
        order = {"target": target, "payload": payload, "timeout": timeout}
        self.put({f"order/{self.round + 1}": order})
        ended = self.join_trial(order, progress)
        keys = [f"answer/{self.round}/{rank}" for rank in range(1, size)]
        for rank, theirs in enumerate(self.get(keys, _ANSWER_SECONDS), 1):
            if theirs is None:
                error = f"rank {rank} did not report within {_ANSWER_SECONDS} s of rank 0"
                ended["ranks"].append({"rank": rank, "failed": True, "error": error})
                continue
            ended["ranks"] += theirs["ranks"]
            ended["log"] += theirs["log"]
            for key in ("stopped", "oom_killed"):
                ended[key] = ended[key] or theirs[key]
        return ended

    def host(self, device: str) -> Host:
        """The host, counting a device for each torchrun process, even on other machines."""
        host = super().host(device)
        if host.device == "cpu" or host.device_count < int(os.environ["LOCAL_WORLD_SIZE"]):
            return host
        return dataclasses.replace(host, device_count=max(host.device_count, world_size()))

    def __exit__(self, *error: object) -> None:
        if error[0] is not KeyboardInterrupt:  # torchrun interrupts the others too
            with suppress(InputError):
                self.put({f"order/{self.round + 1}": None})
        super().__exit__(*error)
