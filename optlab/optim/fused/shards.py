"""Sharded parameters (DTensor, as in FSDP2). Each rank updates its own shard."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optlab.optim.dtensors import is_sharded, local
from optlab.optim.fused.batch import Sums
from optlab.optim.fused.format import Field

#: The process groups over which a tensor is split. Empty if each rank has all of it.
Split = tuple[Any, ...]


def local_grad(param: Any) -> Tensor:
    grad = param.grad
    if is_sharded(grad) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return local(grad)


def _split_dims(param: Any) -> list[int]:
    return [dim for dim, placement in enumerate(param.placements) if not placement.is_replicate()]


def split_of(param: Any) -> Split:
    if not is_sharded(param):
        return ()
    return tuple(param.device_mesh.get_group(dim) for dim in _split_dims(param))


def state_shape(param: Any, field: Field) -> tuple[int, ...]:
    """The shape of a state tensor, over all ranks.

    Blocks are counted within a shard, so flat state has one row for each shard, as long as the
    largest needs. A checkpoint from another number of ranks then has another shape and is refused,
    where one long vector could load with every block out of place.
    """
    if field.shaped:
        return tuple(param.shape)
    if not is_sharded(param):
        return (field.length(param.numel()),)
    largest, counts = list(param.shape), []
    for dim in _split_dims(param):
        counts.append(param.device_mesh.size(dim))
        axis = param.placements[dim].dim
        largest[axis] = -(-largest[axis] // counts[-1])
    return (math.prod(counts), field.length(math.prod(largest)))


def local_state_shape(param: Tensor, field: Field) -> tuple[int, ...]:
    if field.shaped:
        return tuple(local(param).shape)
    shape = state_shape(param, field)
    return (1, shape[1]) if is_sharded(param) else shape


def new_state(param: Any, field: Field) -> Tensor:
    """A field's first value. It is a DTensor if the parameter is, so checkpoints save each part."""
    weights, shape = local(param).detach(), state_shape(param, field)
    values = torch.zeros(local_state_shape(param, field), dtype=field.dtype, device=weights.device)
    if field.from_weights:
        sample = weights.reshape(-1)[:: field.per]
        values.view(-1)[: len(sample)] = sample
    if not is_sharded(param):
        return values
    from torch.distributed.tensor import DTensor, Shard

    placements = [p if field.shaped or p.is_replicate() else Shard(0) for p in param.placements]
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(
        values, param.device_mesh, placements, shape=torch.Size(shape), stride=stride
    )


def sum_over_ranks(sums: Sums, split: Split, device: torch.device) -> Sums:
    if not split:
        return sums
    dtype = torch.float64 if device.type in ("cpu", "cuda") else torch.float32
    total = torch.zeros(2, dtype=dtype, device=device)
    for entry, value in zip(total, sums, strict=True):
        entry.add_(value.to(device) if isinstance(value, Tensor) else value)
    for group in split:
        dist.all_reduce(total, group=group)
    return (total[0], total[1]) if total.is_cuda else (total[0].item(), total[1].item())
