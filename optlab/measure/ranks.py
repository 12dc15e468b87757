"""The processes that share a trial."""

from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Ranks:
    """This process's place among a trial's ranks. Every rank must make the same calls."""

    rank: int = 0
    size: int = 1
    device: torch.device | None = None

    def mean(self, values: list[float]) -> list[float]:
        return [total / self.size for total in self._reduce(values, "SUM")]

    def max(self, values: list[float]) -> list[float]:
        return self._reduce(values, "MAX")

    def _reduce(self, values: list[float], operation: str) -> list[float]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
        return tensor.tolist()
