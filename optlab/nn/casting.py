"""Casting a model to a precision without rounding what it keeps in another dtype on purpose."""

import re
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


def kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> set[int]:
    """The `id` of each fp32 tensor that transformers would not load in this half precision."""
    kept: set[int] = set()
    for module in model.modules() if dtype != torch.float32 else ():
        names = list(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
        if dtype == torch.float16:
            names += getattr(module, "_keep_in_fp32_modules", None) or ()
        if names:
            pattern = re.compile("|".join(name.replace("*", ".*") for name in names))
            named = (*module.named_parameters(), *module.named_buffers())
            kept |= {
                id(x) for name, x in named if pattern.search(name) and x.dtype == torch.float32
            }
    return kept


def cast_weights(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast the weights in place, with the buffers that are in fp32 or in the weights' dtype.

    Unlike `model.to(dtype)`, it leaves other buffers and complex tensors alone, and also the
    float64 weights of a model that is mostly in another dtype. What a transformers model asks to
    keep in fp32 stays so.
    """
    usual = (torch.float32, main_dtype(model))
    weights = [(p, p.data) for p in model.parameters() if p.dtype == torch.float64 != usual[1]]
    kept = kept_in_fp32(model, dtype)
    weights += [(p, p.data) for p in model.parameters() if id(p) in kept]
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if buffer.is_floating_point() and (buffer.dtype not in usual or id(buffer) in kept)
    ]
    getattr(model, _METHODS[dtype])()
    for param, data in weights:
        param.data = data
    for module, name, buffer in buffers:
        setattr(module, name, buffer)
    return model
