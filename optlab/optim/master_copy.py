"""The fp32 copy of some half-precision parameters, kept in step with them."""

from typing import Any

import torch
from torch import Tensor, nn

from optlab.optim.dtensors import local
from optlab.optim.half_precision import scaled, widened


class MasterCopy:
    """One fp32 master tensor, and the half-precision parameters that it mirrors."""

    _own_version = -1

    def __init__(self, params: list[Tensor], flat: bool) -> None:
        self.params = params
        self.flat = flat
        if flat:
            size = sum(param.numel() for param in params)
            values = torch.empty(size, dtype=torch.float32, device=params[0].device)
            for param, part in self.split(values):
                part.copy_(param.detach())
        self.tensor = nn.Parameter(values) if flat else widened(params[0])
        self._mark_in_step()

    def _mark_in_step(self) -> None:
        self._seen, self._own_version = self._versions(), self.tensor._version

    def _versions(self) -> list[tuple[int, int]]:
        # Assigning to `.data` changes the address, and leaves the version alone.
        return [(param._version, local(param).data_ptr()) for param in self.params]

    def fits(self) -> bool:
        """Whether the parameters still have the size and device that they were copied with."""
        shape = (sum(map(Tensor.numel, self.params)),) if self.flat else self.params[0].shape
        same_device = all(param.device == self.tensor.device for param in self.params)
        return same_device and shape == self.tensor.shape

    def split(self, tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each parameter with its part of a tensor that is shaped like the master."""
        if not self.flat:
            return [(self.params[0], tensor)]
        parts = tensor.split([param.numel() for param in self.params])
        return [(p, part.view(p.shape)) for p, part in zip(self.params, parts, strict=True)]

    def join(self, parts: dict[Tensor, Tensor | None]) -> Tensor:
        """Undo `split`. torch drops the state of a frozen parameter, which keeps its weights."""
        self.read_model()
        values = [
            now if (part := parts[param]) is None else part.to(now.device)
            for param, now in self.split(self.tensor.detach())
        ]
        return torch.cat([part.flatten() for part in values]) if self.flat else values[0]

    @torch.no_grad()
    def read_model(self) -> None:
        """Copy in weights that were changed externally, such as by `model.load_state_dict`."""
        if self._own_version != self.tensor._version and self._seen == self._versions():
            return  # The master itself was edited.
        # A write through `.data` leaves no trace, so the values are compared every time.
        for param, part in self.split(self.tensor):
            # Where the master still rounds to the weight, its low bits remain good.
            wide, half = local(part), local(param)
            torch.where(wide.to(half.dtype) == half, wide, half, out=wide)
        self._mark_in_step()

    def write_model(self) -> None:
        for param, part in self.split(self.tensor):
            param.copy_(part)
        self._mark_in_step()

    def take_gradients(self, multiplier: float, release: bool) -> list[tuple[Tensor, Tensor]]:
        """Set the master's gradient. Returns the parts without one, and their present values."""
        if all(param.grad is None for param in self.params):
            return []
        idle = [(part, part.clone()) for p, part in self.split(self.tensor) if p.grad is None]
        grad: Any = self.params[0].grad
        if self.flat:
            grad = torch.empty_like(self.tensor)
            for param, part in self.split(grad):
                if param.grad is None:
                    part.zero_()
                else:
                    part.copy_(param.grad.to_dense())
        self.tensor.grad = scaled(grad, multiplier)
        for param in self.params if release else ():
            param.grad = None
        return idle
