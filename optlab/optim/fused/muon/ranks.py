"""Sharing Muon's matrices among ranks. Each tensor has one owner, which orthogonalises it.

Momentum and the weight update are elementwise, and stay with each rank's own shard. Only the
direction between them travels. A batch lays the ranks' directions out in one buffer, by owner.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from optlab.optim.dtensors import is_sharded, local


class Sharing(NamedTuple):
    """The ranks that share a tensor's work, and the dimension that they shard it along, if any."""

    group: Any = None
    dim: int | None = None

    @property
    def size(self) -> int:
        return 1 if self.group is None else dist.get_world_size(self.group)

    @property
    def rank(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)


def sharing_of(param: Any, replicas: Any) -> Sharing:
    """`replicas` is the process group whose ranks all hold the same plain tensors, or None."""
    if not is_sharded(param):
        return Sharing(replicas)
    from torch.distributed.tensor import Shard

    split = [(i, each) for i, each in enumerate(param.placements) if not each.is_replicate()]
    if len(split) == 1 and type(split[0][1]) is Shard:
        return Sharing(param.device_mesh.get_group(split[0][0]), split[0][1].dim)
    return Sharing()  # Sharded in several ways: every rank gathers it, and repeats the work.


class Exchange:
    """Brings whole directions to their owners, and the results back into `shards`, at one step.

    Args:
        owned: Each rank's parameters.
    """

    def __init__(self, sharing: Sharing, owned: Sequence[Sequence[Tensor]], dtype: torch.dtype):
        self._sharing, self._owned, self._own = sharing, owned, owned[sharing.rank]
        params = [param for each in owned for param in each]
        self._lengths = [sum(local(param).numel() for param in each) for each in owned]
        self._buffer = torch.empty(sum(self._lengths), dtype=dtype, device=local(params[0]).device)
        #: For each parameter, room for this rank's part of its direction.
        self.shards = dict(
            zip(params, _cut(self._buffer, [local(p).shape for p in params]), strict=True)
        )

    def collect(self) -> dict[Tensor, Tensor]:
        """The whole directions of this rank's own parameters, contiguous and free to overwrite."""
        group, dim = self._sharing
        if dim is None:
            return {param: _whole(self.shards[param], param) for param in self._own}
        received, lengths, pieces = self._room_for_pieces(dim)
        dist.all_to_all_single(received, self._buffer, lengths, self._lengths, group)
        return {param: torch.cat(each, dim) for param, each in pieces.items()}

    def distribute(self, wholes: dict[Tensor, Tensor]) -> None:
        group, dim = self._sharing
        if dim is not None:
            sent, lengths, pieces = self._room_for_pieces(dim)
            for param, each in pieces.items():
                parts = wholes[param].split([piece.shape[dim] for piece in each], dim)
                torch._foreach_copy_(each, parts)
            dist.all_to_all_single(self._buffer, sent, self._lengths, lengths, group)
        elif group is not None:
            self._broadcast(self._buffer.split(self._lengths))
        else:
            for param in filter(is_sharded, self._own):
                self.shards[param].copy_(_shard(wholes[param], param))

    def synchronize(self, states: dict[Tensor, Tensor]) -> None:
        """Give all ranks the owners' copies of some small flat state, so that any can save it."""
        if self._sharing.group is None or not states:
            return
        owned = [[states[param] for param in each if param in states] for each in self._owned]
        tensors = [tensor for each in owned for tensor in each]
        flat = torch.cat(tensors)
        self._broadcast(flat.split([sum(map(len, each)) for each in owned]))
        torch._foreach_copy_(tensors, flat.split([len(tensor) for tensor in tensors]))

    def _broadcast(self, parts: Sequence[Tensor]) -> None:
        group = self._sharing.group
        pending = [
            dist.broadcast(part, group=group, group_src=owner, async_op=True)
            for owner, part in enumerate(parts)
            if len(part)
        ]
        for each in pending:
            each.wait()  # With NCCL the stream waits, and the host goes on.

    def _room_for_pieces(self, dim: int) -> tuple[Tensor, list[int], dict[Tensor, list[Tensor]]]:
        """Room for every rank's shards of our own parameters, each rank's length, and the views."""
        size = self._sharing.size
        shapes = [_shard_shape(p.shape, dim, rank, size) for rank in range(size) for p in self._own]
        room = self._buffer.new_empty(sum(param.numel() for param in self._own))
        views, count = _cut(room, shapes), len(self._own)
        lengths = [sum(map(Tensor.numel, views[r * count : (r + 1) * count])) for r in range(size)]
        return room, lengths, {param: views[i::count] for i, param in enumerate(self._own)}


def _cut(flat: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
    pieces = flat.split_with_sizes([shape.numel() for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _shard_shape(shape: torch.Size, dim: int, rank: int, ranks: int) -> torch.Size:
    """As `torch.chunk` cuts: the last shards may be short or empty."""
    longest = -(-shape[dim] // ranks)
    length = max(0, min(longest, shape[dim] - rank * longest))
    return torch.Size([*shape[:dim], length, *shape[dim + 1 :]])


def _whole(shard: Tensor, param: Any) -> Tensor:
    if not is_sharded(param):
        return shard
    from torch.distributed.tensor import DTensor

    mesh, placements = param.device_mesh, param.placements
    stride = torch.empty(param.shape, device="meta").stride()
    whole = DTensor.from_local(shard, mesh, placements, shape=param.shape, stride=stride)
    return whole.full_tensor().contiguous()


def _shard(whole: Tensor, param: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return local(distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None))
