"""Counting a model's floating-point operations in one forward pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optlab.worker.meters.matmuls import multiply_adds
from optlab.worker.meters.storage import plain_tensors


class FlopCount(TorchDispatchMode):
    """The work of matrix products, convolutions and attention, with the backward pass's.

    As in "model FLOPs", a multiply-add is two operations, a product costs as much again for each
    operand that needs a gradient, and recomputation and the optimizer count for nothing.
    """

    def __init__(self, model: nn.Module, *, backward: bool) -> None:
        super().__init__()
        self.flops = 0
        self._model, self._backward = model, backward
        self._before: list[int] = []

    @contextmanager
    def counting(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self._model.modules():
                if _is_linear(layer) or isinstance(layer, nn.RNNBase):
                    stack.enter_context(layer.register_forward_pre_hook(self._enter_layer))
                    stack.enter_context(layer.register_forward_hook(self._leave_layer))
            with self:
                yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name.startswith("_scaled_dot_product_"):
            query, key, value = args[:3]
            scores = query.shape[:-1].numel() * key.shape[-2]
            query_too, key_too, value_too = map(_needs_gradient, (query, key, value))
            self._add(scores * query.shape[-1], query_too, key_too)
            self._add(scores * value.shape[-1], query_too or key_too, value_too)
        elif product := multiply_adds(name, args, output):
            work, left, right = product
            # A custom Function may already compute its gradients here, as the chunked loss does.
            self._add(work, *(x.requires_grad and torch.is_grad_enabled() for x in (left, right)))
        return output

    def _add(self, work: int, *need_gradients: bool) -> None:
        backward = self._backward and (torch.is_grad_enabled() or _in_custom_function())
        self.flops += 2 * work * (1 + backward * sum(need_gradients))

    def _enter_layer(self, layer: nn.Module, inputs: Any) -> None:
        self._before.append(self.flops)

    def _leave_layer(self, layer: Any, inputs: Any, output: Any) -> None:
        """Quantized, FP8 and recurrent layers hide their products, so go by their shapes."""
        before, given = self._before.pop(), tree_leaves(inputs)[:1]
        if not (given and isinstance(given[0], Tensor)) or given[0].is_nested:
            return
        if not isinstance(tree_leaves(output)[0], Tensor):  # a chunked loss multiplies them later
            return
        self.flops, rows = before, given[0].shape[:-1].numel()
        if isinstance(layer, nn.RNNBase):
            for weight in layer.parameters():
                self._add(rows * weight.numel() * (weight.ndim == 2), True, weight.requires_grad)
        else:
            work = rows * layer.in_features * layer.out_features
            self._add(work, _needs_gradient(given[0]), layer.weight.requires_grad)


def _in_custom_function() -> bool:
    """Such as a reentrant checkpoint. Unlike `no_grad`, it also turns forward-mode AD off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _needs_gradient(activation: Tensor) -> bool:
    return activation.requires_grad or _in_custom_function()


def _is_linear(layer: nn.Module) -> bool:
    own = dict(layer.named_parameters(recurse=False))
    shaped = hasattr(layer, "in_features") and hasattr(layer, "out_features")
    return (
        shaped
        and not isinstance(layer, torch.jit.ScriptModule)
        and "weight" in own
        and own.keys() <= {"weight", "bias"}
    )


def count_values(batch: Any) -> int:
    """The values in a batch's tensors, by which one pass's FLOPs are scaled to other batches."""
    return sum(tensor.numel() for tensor in plain_tensors(batch))
