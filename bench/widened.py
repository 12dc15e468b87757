"""The `gpt` workload, for a CPU without bf16 instructions, where torch's bf16 matmul is very slow.

Each product is taken in fp32 and rounded once to bf16, as hardware with a wide accumulator does.
Losses carry over to such hardware. Speed and peak memory do not.
"""

from functools import partial

import torch

from optlab.workloads.reference import build

_LIBRARY = torch.library.Library("aten", "IMPL")


def _product(out_variant, *tensors, **options):
    dtype = tensors[0].dtype
    wide = [tensor.float() if dtype == torch.bfloat16 else tensor for tensor in tensors]
    return out_variant(*wide, **options, out=wide[0].new_empty(0)).to(dtype)


def gpt(**options):
    for name in ("mm", "addmm"):
        _LIBRARY.impl(name, partial(_product, getattr(torch, name)), "CPU")
    return build("gpt", **options)
