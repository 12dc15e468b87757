"""Making an unchanged loss function use `chunked_cross_entropy`.

While the loss runs, the output layer returns its operands in place of their product. They follow
what the model and the loss do to logits, until `F.cross_entropy` receives them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optlab.errors import InvalidError
from optlab.nn.cross_entropy import autocast_dtype, autocast_to, chunked_cross_entropy
from optlab.nn.roles import find_head

Loss = Callable[[Any, Any], Tensor]


class NeedsLogitsError(InvalidError, AttributeError):
    """An AttributeError too, so that `hasattr` works on deferred logits."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"chunked cross-entropy cannot be used: {cause}. Use the full one.")


def chunk_loss(model: nn.Module, loss: Loss, *, chunk_size: int | None = None) -> Loss:
    """`loss(model, batch)`, with its `F.cross_entropy` of a language model's logits chunked.

    On their way the logits may be reshaped, sliced, cast, scaled, given a bias or soft-capped.
    Anything else raises, and names the operation. Outside the returned function the model gives
    its logits as before. Call this after swapping layers and adding adapters.
    """
    head = output_layer(model)
    switch = _Switch(chunk_size)
    head.forward = partial(_forward, head, head.forward, switch)  # type: ignore[method-assign]

    def chunked(model: Any, batch: Any) -> Tensor:
        switch.on, switch.used = True, False
        try:
            value = loss(model, batch)
        finally:
            switch.on = False
        if not switch.used:
            raise NeedsLogitsError("the loss never passes the output layer's logits to it")
        return value

    return chunked


def output_layer(model: nn.Module) -> nn.Linear:
    """The plain linear layer that gives a language model's logits."""
    name = find_head(model)
    if name is None or not any(hasattr(each, "num_embeddings") for each in model.modules()):
        lacks = "output layer named head or lm_head" if name is None else "token embedding"
        raise NeedsLogitsError(f"it is for language models, and this model has no {lacks}")
    head = model.get_submodule(name)
    if hasattr(head, "base_layer"):
        raise NeedsLogitsError(f"the output layer, {name}, has an adapter")
    # The last of a head's layers, or the copy that peft's modules_to_save trains.
    layers = [each for each in head.modules() if hasattr(each, "out_features")] or [head]
    layer = layers[-1]
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
        kind = type(layer).__name__
        raise NeedsLogitsError(f"the output layer, {name}, is a {kind} and not a plain nn.Linear")
    if hasattr(layer.weight, "__tensor_flatten__"):
        kind = type(layer.weight).__name__
        raise NeedsLogitsError(f"the weight of the output layer, {name}, is stored as {kind}")
    return layer


class _Switch:
    def __init__(self, chunk_size: int | None) -> None:
        self.chunk_size, self.on, self.used = chunk_size, False, False


def _forward(head: nn.Linear, plain: Callable[[Tensor], Any], switch: _Switch, x: Tensor) -> Any:
    if not switch.on:
        return plain(x)
    weight, bias = head.weight, head.bias
    return DeferredLogits(switch, x, weight, bias, autocast_dtype(x), x.ndim - 1, 1.0, None)


class DeferredLogits:
    """Stands for `scale * linear(hidden)`, or with `cap` for `cap * tanh(scale * linear(hidden))`.

    `hidden` is laid out as the logits would be, with its width at `axis` for their vocabulary.
    """

    def __init__(
        self,
        switch: _Switch,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        autocast: torch.dtype | None,
        axis: int,
        scale: float,
        cap: float | None,
    ) -> None:
        self.switch, self.hidden, self.weight, self.bias = switch, hidden, weight, bias
        self.autocast, self.axis, self.scale, self.cap = autocast, axis, scale, cap
        self.ndim, self.device, self.dtype = hidden.ndim, hidden.device, autocast or hidden.dtype
        self.shape = torch.Size([*hidden.shape[:axis], weight.shape[0], *hidden.shape[axis + 1 :]])

    def _with(self, **changes: Any) -> "DeferredLogits":
        fields: dict[str, Any] = {"hidden": self.hidden, "weight": self.weight, "bias": self.bias}
        fields |= {"axis": self.axis, "scale": self.scale, "cap": self.cap}
        return DeferredLogits(self.switch, autocast=self.autocast, **fields | changes)

    def __getattr__(self, name: str) -> Any:
        raise _unsupported(name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name not in _FUNCTIONS or not isinstance(args[0] if args else None, cls):
            raise _unsupported(name)
        return getattr(cls, name)(*args, **(kwargs or {}))

    def cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        size_average: bool | None = None,
        reduce: bool | None = None,
    ) -> Tensor:
        for unsupported, name in (
            (weight is not None, "class weights"),
            (label_smoothing, "label_smoothing"),
            (reduction == "none" or (size_average, reduce) != (None, None), "this reduction"),
            (target.is_floating_point(), "probabilities as targets"),
            (self.axis != min(1, self.ndim - 1), "classes other than the vocabulary"),
            (self.cap is not None and self.cap <= 0, "a negative soft cap"),
        ):
            if unsupported:
                raise NeedsLogitsError(f"the loss asks F.cross_entropy for {name}")
        self.switch.used = True
        # The products are the head's, so they run under the autocast that it was called in.
        with autocast_to(self.autocast, self.hidden):
            return chunked_cross_entropy(
                self.hidden.movedim(self.axis, -1),
                self.weight,
                target,
                self.bias,
                ignore_index,
                reduction=reduction,
                scale=self.scale * (self.cap or 1),
                softcap=self.cap,
                chunk_size=self.switch.chunk_size,
            )

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **kwargs: Any) -> "DeferredLogits":
        """The softmax is in fp32 or wider, whatever the logits are cast to."""
        return self

    contiguous = type_as = to

    def reshape(self, *sizes: Any) -> "DeferredLogits":
        *leading, last = sizes[0] if isinstance(sizes[0], tuple | list) else sizes
        hidden = self.hidden
        keeps_rows = last == -1 and torch.Size(leading).numel() == hidden.shape[:-1].numel()
        if self.axis != self.ndim - 1 or not (last == self.shape[-1] or keeps_rows):
            raise _unsupported("a reshape across the vocabulary")
        return self._with(hidden=hidden.reshape(*leading, hidden.shape[-1]), axis=len(leading))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "DeferredLogits":
        if end_dim % self.ndim >= self.axis:
            raise _unsupported("a flatten across the vocabulary")
        hidden = self.hidden.flatten(start_dim, end_dim)
        return self._with(hidden=hidden, axis=self.axis + hidden.ndim - self.ndim)

    def permute(self, *dims: Any) -> "DeferredLogits":
        order = [dim % self.ndim for dim in (dims[0] if len(dims) == 1 else dims)]
        return self._with(hidden=self.hidden.permute(order), axis=order.index(self.axis))

    def transpose(self, dim0: int, dim1: int) -> "DeferredLogits":
        order = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self.permute(order)

    def __getitem__(self, index: Any) -> "DeferredLogits":
        parts = list(index) if isinstance(index, tuple) else [index]
        masks = [x for x in parts if isinstance(x, Tensor) and x.dtype == torch.bool]
        indexed = sum(x is not None for x in parts) + sum(mask.ndim - 1 for mask in masks)
        reaches_last = indexed == self.ndim or any(x is Ellipsis for x in parts)
        words = parts.pop() if reaches_last and parts[-1] is not Ellipsis else slice(None)
        if self.axis != self.ndim - 1 or not isinstance(words, slice):
            raise _unsupported("indexing of the vocabulary")
        hidden = self.hidden[(*parts, slice(None))]
        picked = self._with(hidden=hidden, axis=hidden.ndim - 1)
        if words == slice(None):
            return picked
        bias = None if self.bias is None else self.bias[words]
        return picked._with(weight=self.weight[words], bias=bias)

    def mul(self, factor: Any) -> "DeferredLogits":
        if not isinstance(factor, int | float):
            raise _unsupported("a product with a tensor")
        if self.cap is None:
            return self._with(scale=self.scale * factor)
        return self._with(cap=self.cap * factor)

    def div(self, divisor: Any) -> "DeferredLogits":
        return self.mul(1 / divisor)

    def tanh(self) -> "DeferredLogits":
        if self.cap is not None:
            raise _unsupported("a second tanh")
        return self._with(cap=1.0)

    def add(self, bias: Any) -> "DeferredLogits":
        fits = isinstance(bias, Tensor) and bias.numel() == self.shape[-1] == bias.shape[-1]
        if not fits or self.cap is not None or self.axis != self.ndim - 1:
            raise _unsupported("a sum with something other than a bias")
        bias = bias.reshape(-1) / self.scale
        return self._with(bias=bias if self.bias is None else self.bias + bias)

    def __sub__(self, other: Any) -> "DeferredLogits":
        return self.add(-other)

    __mul__ = __rmul__ = mul
    __truediv__ = div
    __add__ = add
    float = double = to  # last, as the name hides the type in this class


_FUNCTIONS = ("cross_entropy", "tanh", "mul", "div", "add", "reshape", "flatten")


def _unsupported(operation: str) -> NeedsLogitsError:
    return NeedsLogitsError(f"the model or the loss applies {operation} to the logits")
