"""A trial's ranks and their collective operations."""

import os
import socket
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Ranks:
    """This process's place among a trial's ranks. Every rank must make the same calls."""

    rank: int = 0
    size: int = 1
    _total_threads: list[int] = field(default_factory=list, repr=False)

    def share_threads(self) -> None:
        """Divide the CPU threads among the local ranks."""
        self._total_threads[:] = [self.threads]
        local = int(os.environ.get("LOCAL_WORLD_SIZE", self.size)) if self.size > 1 else 1
        torch.set_num_threads(max(1, self.threads // local))

    @property
    def threads(self) -> int:
        """The thread count before dividing, which is part of the hardware description."""
        return self._total_threads[0] if self._total_threads else torch.get_num_threads()

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, in their order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def mean(self, values: list[float]) -> list[float]:
        return [total / self.size for total in self._reduce(values, "SUM")]

    def max(self, values: list[float]) -> list[float]:
        return self._reduce(values, "MAX")

    def _reduce(self, values: list[float], operation: str) -> list[float]:
        if self.size == 1:
            return values
        # On the host, since a step that sums its ranks' counts must not wait for the device.
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
        return tensor.tolist()


def join(store: dist.Store, rank: int, size: int, device: torch.device) -> Ranks:
    """Start the default process group: gloo on CPUs, and the accelerator's own otherwise."""
    if os.environ["LOCAL_WORLD_SIZE"] == str(size):
        # All are on this machine, so nothing needs to listen on the network.
        names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if names else ():
            os.environ.setdefault(variable, names[0])
    backend = "gloo"
    if device.type != "cpu":  # with gloo beside it, for what is on the host
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    return Ranks(rank, size)
