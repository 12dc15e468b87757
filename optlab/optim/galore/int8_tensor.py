"""A tensor subclass that acts as floating point and stores one byte per value."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from optlab.optim.galore.quantize import Quantized, dequantize, quantize

aten = torch.ops.aten


class Int8Weight(Tensor):
    """Holds uint8 codes, and decodes them for the length of each operation that reads them.

    Its dtype is a floating one, so its `.grad` is an ordinary tensor that clipping and loss scalers
    see. Views and casts stay encoded: those are what a linear layer saves for backward, and decoded
    ones would bring the whole float model back for the length of a step.
    """

    codes: Tensor
    scale: Tensor
    zero: Tensor
    group_size: int

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Quantized, group_size: int, layout: Tensor) -> "Int8Weight":
        """`layout` supplies the dtype, shape, strides and storage offset."""
        return Tensor._make_wrapper_subclass(
            cls,
            layout.shape,
            strides=layout.stride(),
            storage_offset=layout.storage_offset(),
            dtype=layout.dtype,
            device=stored.codes.device,
        )

    def __init__(self, stored: Quantized, group_size: int, layout: Tensor) -> None:
        self.codes, self.scale, self.zero = stored
        self.group_size = group_size

    @classmethod
    def from_float(cls, values: Tensor, group_size: int) -> "Int8Weight":
        layout = torch.empty(values.shape, dtype=values.dtype, device="meta")
        return cls(quantize(values.detach(), 8, group_size), group_size, layout)

    @property
    def stored(self) -> Quantized:
        return Quantized(self.codes, self.scale, self.zero)

    def decode(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as a plain tensor, outside autograd."""
        return self._window(self._all_values().to(dtype or self.dtype))

    def encode_(self, values: Tensor, generator: torch.Generator | None = None) -> None:
        """Replace every value, with new scales. A generator makes the rounding stochastic."""
        self._store(quantize(values, 8, self.group_size, generator))
        torch.autograd.graph.increment_version(self)

    def _all_values(self) -> Tensor:
        return dequantize(self.stored, 8, self.group_size, self.codes.numel())

    def _window(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    def _layout(self, dtype: torch.dtype | None = None) -> Tensor:
        flat = torch.empty(self.codes.shape, dtype=dtype or self.dtype, device="meta")
        return self._window(flat)

    def _store(self, stored: Quantized) -> None:
        for mine, new in zip(self.stored, stored, strict=True):
            mine.copy_(new)

    def _copied(self, dtype: torch.dtype | None, device: torch.device | None) -> "Int8Weight":
        stored = Quantized(*(part.to(device=device, copy=True) for part in self.stored))
        return Int8Weight(stored, self.group_size, self._layout(dtype))

    def _has_same_layout(self, other: Any) -> bool:
        return (
            isinstance(other, Int8Weight)
            and (other.group_size, other.shape) == (self.group_size, self.shape)
            and all(t.is_contiguous() and t.numel() == t.codes.numel() for t in (self, other))
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, cls):
            if func.is_view and func is not aten.view.dtype:
                layouts = func(first._layout(), *args[1:], **kwargs)
                views = tree_map_only(
                    Tensor, lambda layout: cls(first.stored, first.group_size, layout), layouts
                )
                return return_and_correct_aliasing(func, args, kwargs, views)
            if func is aten._to_copy.default:
                dtype = kwargs.get("dtype") or first.dtype
                if dtype.is_floating_point:
                    return first._copied(dtype, kwargs.get("device"))
            if func is aten.copy_.default and first._has_same_layout(args[1]):
                first._store(args[1].stored)
                return first
        if func._schema.is_mutable:
            return _run_in_place(func, args, kwargs)
        args, kwargs = tree_map_only(cls, cls.decode, (args, kwargs))
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[int, torch.dtype, int]]:
        return list(Quantized._fields), (self.group_size, self.dtype, int(self.storage_offset()))

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: tuple[int, torch.dtype, int], size: Any, stride: Any
    ) -> "Int8Weight":
        group_size, dtype, offset = context
        flat = torch.empty(parts["codes"].shape, dtype=dtype, device="meta")
        return Int8Weight(Quantized(**parts), group_size, flat.as_strided(size, stride, offset))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Int8Weight":
        clone = self._copied(None, None).requires_grad_(self.requires_grad)
        assert isinstance(clone, Int8Weight)
        extras = {key: value for key, value in vars(self).items() if key not in vars(clone)}
        vars(clone).update(copy.deepcopy(extras, memo))
        return clone

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Weight(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


def _run_in_place(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a mutating operation on decoded values, and encode those that it changed."""
    weights = {id(t): t for t in tree_leaves((args, kwargs)) if isinstance(t, Int8Weight)}
    flats = {key: weight._all_values().to(weight.dtype) for key, weight in weights.items()}
    windows = {key: weight._window(flats[key]) for key, weight in weights.items()}
    args, kwargs = tree_map_only(Int8Weight, lambda weight: windows[id(weight)], (args, kwargs))
    result = func(*args, **kwargs)
    for key, weight in weights.items():
        # Encoding twice moves values a little, which would desynchronise ranks after DDP's first
        # broadcast.
        if weight.is_meta or not torch.equal(flats[key], weight._all_values().to(weight.dtype)):
            weight._store(quantize(flats[key], 8, weight.group_size))
    originals = {id(window): weights[key] for key, window in windows.items()}
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
