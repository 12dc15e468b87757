"""An operator's call without its tensors, and the outputs that its meta kernel gives."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

PLAIN_TYPES = frozenset((int, float, bool, type(None), torch.dtype))
"""Asking whether one of these is a tensor would be slow."""


class NeedsValuesError(Exception):
    """What the code allocates depends on the values in its tensors."""


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        """The bytes of the smallest storage that holds it."""
        last = sum(
            (length - 1) * step for length, step in zip(self.shape, self.stride, strict=True)
        )
        return 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize


class Output(NamedTuple):
    layout: TensorLayout
    size: int
    input: int | None
    """If it is one of the call's tensors, which of them."""


class OperatorCall(NamedTuple):
    func: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    scalar_types: tuple[type, ...]
    """1, 1.0 and True are equal as keys, and give different dtypes."""

    def arguments(
        self, make: Callable[[TensorLayout], Tensor], device: str
    ) -> tuple[list[Any], dict[str, Any]]:
        """Arguments for `func`, with a tensor from `make` in the place of each layout."""

        def restore(value: Any) -> Any:
            if isinstance(value, TensorLayout):
                return make(value)
            if isinstance(value, torch.device):
                return torch.device(device)
            return [restore(each) for each in value] if isinstance(value, tuple) else value

        return restore(self.args), {name: restore(value) for name, value in self.kwargs}


def call_of(func: Any, args: Any, kwargs: dict[str, Any]) -> OperatorCall:
    named = tuple(zip(kwargs, map(_key, kwargs.values()), strict=True)) if kwargs else ()
    return OperatorCall(func, tuple(map(_key, args)), named, tuple(map(type, args)))


def _key(value: Any) -> Any:
    if type(value) in PLAIN_TYPES:
        return value
    if isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    if isinstance(value, Tensor):
        strided = value.layout == torch.strided
        return TensorLayout(value.shape, value.stride(), value.dtype) if strided else None
    return None if isinstance(value, torch.Generator) else value


@lru_cache(maxsize=2**14)
def outputs_of(call: OperatorCall) -> Any:
    """What the call returns, with an Output in the place of each tensor."""
    inputs: list[Tensor] = []
    if call.func is torch.ops.aten._grouped_mm.default and call.args[0].dtype != torch.bfloat16:
        # Its meta kernel takes only bf16, though the real one falls back for other types.
        halves = [each._replace(dtype=torch.bfloat16) for each in call.args[:2]]
        layout = outputs_of(call._replace(args=(*halves, *call.args[2:]))).layout
        layout = layout._replace(dtype=call.args[0].dtype)
        return Output(layout, layout.size, None)

    def make(layout: TensorLayout) -> Tensor:
        empty = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")
        inputs.append(empty)
        return empty

    def describe(value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.layout != torch.strided:
                raise NeedsValuesError("it uses sparse tensors")
            same = next((i for i, each in enumerate(inputs) if each is value), None)
            layout = TensorLayout(value.shape, value.stride(), value.dtype)
            return Output(layout, layout.size, same)
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(describe, value))
        return value

    args, kwargs = call.arguments(make, "meta")
    if call.func.name() == "bitsandbytes::int8_double_quant" and not any(
        [*args[1:], *kwargs.values()]
    ):
        # Its meta kernel counts the outliers, though without a threshold there are none.
        x = args[0]
        codes = [torch.empty_like(x, dtype=torch.int8) for _ in range(2)]
        scales = [x.new_empty(n, dtype=torch.float32) for n in (x.shape[:-1].numel(), x.shape[-1])]
        return describe((*codes, *scales, None))
    try:
        return describe(call.func(*args, **kwargs))
    except RuntimeError as error:
        dynamic = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
        if isinstance(error, NotImplementedError) or dynamic.intersection(call.func.tags):
            raise NeedsValuesError(f"what {call.func.name()} returns depends on values") from None
        raise
