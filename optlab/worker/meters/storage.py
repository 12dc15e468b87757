"""Counting the bytes that tensors hold. Shared storage counts once."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_SMALL_TENSOR, _PIECES = 4096, 16


def plain_tensors(value: Any, _seen: set[int] | None = None) -> Iterator[Tensor]:
    """The ordinary tensors inside containers, sharded and quantized tensors, and state objects."""
    seen = set() if _seen is None else _seen
    if isinstance(value, Tensor):
        if hasattr(value, "__tensor_flatten__"):
            inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
            inner = [each for each in inner if isinstance(each, Tensor)]  # not a DTensor's mesh
        elif value.layout == torch.sparse_coo:
            inner = [value._indices(), value._values()]
        else:
            yield value
            # bitsandbytes keeps the scales of quantized weights in these attributes.
            inner = [getattr(value, name, None) for name in ("quant_state", "SCB")]
    elif id(value) in seen or isinstance(value, type | nn.Module | Optimizer) or callable(value):
        return
    elif isinstance(value, Mapping):
        inner = list(value.values())
    elif isinstance(value, list | tuple):
        inner = list(value)
    else:
        inner = list(getattr(value, "__dict__", {}).values())
    if not isinstance(value, Tensor):
        seen.add(id(value))
    for item in inner:
        yield from plain_tensors(item, seen)


def _storages(tensors: Iterable[Any]) -> dict[tuple[str, int], Tensor]:
    found = plain_tensors(list(tensors))
    return {(str(each.device), each.untyped_storage().data_ptr()): each for each in found}


def bytes_by_dtype(tensors: Iterable[Any], without: Iterable[Any] = ()) -> dict[str, int]:
    """Storage bytes by dtype, leaving out any storage that the tensors in `without` also use."""
    excluded = _storages(without)
    totals: Counter[str] = Counter()
    for key, tensor in _storages(tensors).items():
        if key not in excluded:
            totals[dtype_name(tensor.dtype)] += tensor.untyped_storage().nbytes()
    return dict(totals)


def total_bytes(tensors: Iterable[Any], without: Iterable[Any] = ()) -> int:
    return sum(bytes_by_dtype(tensors, without).values())


def has_storage(tensor: Tensor) -> bool:
    """False for a lazy parameter, a sparse layout, and a subclass that only wraps other data."""
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (wraps or nn.parameter.is_lazy(tensor)) and tensor.layout == torch.strided


def sharing_storage(tensors: Iterable[Any], others: Iterable[Any]) -> list[Tensor]:
    """Those of the tensors whose storage one of the others uses too."""
    shared = _storages(others)
    return [tensor for key, tensor in _storages(tensors).items() if key in shared]


def paged_bytes(tensors: Iterable[Any]) -> int:
    """Bytes in CUDA managed memory, which torch's allocator does not see."""
    return total_bytes(t for t in plain_tensors(list(tensors)) if getattr(t, "is_paged", False))


def in_pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """Views that cover a tensor, so that a check's temporaries stay smaller than its gradient."""
    if tensor.numel() <= _SMALL_TENSOR:
        return (tensor,)
    return tensor.chunk(_PIECES, dim=max(range(tensor.dim()), key=tensor.size))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def state_of(optimizer: Optimizer) -> list[Any]:
    """What an optimizer keeps for its parameters, without step counters."""
    kept: list[Any] = []
    for state in optimizer.state.values():
        if isinstance(state, Mapping):
            kept += [value for key, value in state.items() if key != "step"]
        else:
            kept.append(state)
    return kept


def weights_of(model: nn.Module) -> list[Any]:
    """A model's parameters and buffers, and the scales in a bitsandbytes layer's state."""
    scales = [getattr(getattr(module, "state", None), "SCB", None) for module in model.modules()]
    return [*model.parameters(), *model.buffers(), *scales]
