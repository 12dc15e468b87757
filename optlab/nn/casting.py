"""Casting a model to a precision without rounding what it keeps in another dtype on purpose."""

from collections import Counter

import torch
from torch import nn

_METHODS = {torch.float32: "float", torch.bfloat16: "bfloat16", torch.float16: "half"}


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
    weights = [(p, p.data) for p in model.parameters() if p.dtype == torch.float64 != usual[1]]
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if buffer.is_floating_point() and buffer.dtype not in usual
    ]
    getattr(model, _METHODS[dtype])()
    for param, data in weights:
        param.data = data
    for module, name, buffer in buffers:
        setattr(module, name, buffer)
    return model
