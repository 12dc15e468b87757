"""Casting a model to a precision without rounding what it keeps in another dtype on purpose."""

from collections import Counter

import torch
from torch import Tensor, nn


def main_dtype(model: nn.Module) -> torch.dtype:
    """The dtype of most of the model's floating weights."""
    sizes: Counter[torch.dtype] = Counter()
    for param in model.parameters():
        if param.is_floating_point() and not nn.parameter.is_lazy(param):
            sizes[param.dtype] += param.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def cast_weights(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast the weights in place, with the buffers that are in fp32 or in the weights' dtype.

    Unlike `model.to(dtype)`, it leaves other buffers and complex tensors alone, and also the
    float64 weights of a model that is mostly in another dtype.
    """
    usual = (torch.float32, main_dtype(model))

    def cast(tensor: Tensor) -> Tensor:
        is_half_weight = isinstance(tensor, nn.Parameter) and tensor.dtype in (
            torch.bfloat16,
            torch.float16,
        )
        return tensor.to(dtype) if tensor.dtype in usual or is_half_weight else tensor

    return model._apply(cast)
