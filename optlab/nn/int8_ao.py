"""torchao's int8 matmuls in training. Importing this module imports torchao."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._triton import has_triton
from torchao.prototype.quantized_training import int8_mixed_precision as ao

from optlab.nn import surgery
from optlab.nn.fp8 import on_aligned_rows, why_not_aligned
from optlab.nn.patterns import Patterns

# torch's int8 matmul on CUDA needs sizes that are multiples of 8, and more than 16 rows.
MULTIPLE, ROWS = 8, 32


class Int8MatmulLinear(ao.Int8MixedPrecisionTrainingLinear):
    """torchao's layer, for any count of tokens and under any device's autocast."""

    def forward(self, input: Tensor) -> Tensor:
        x = surgery.autocast_input(input)
        out = on_aligned_rows(self._multiply, x, ROWS)
        # Added in fp32, a bias would give the backward pass scales of two dtypes.
        return out if self.bias is None else out + self.bias.to(out.dtype)

    def _multiply(self, rows: Tensor) -> Tensor:
        function = ao._Int8MixedPrecisionTrainingLinearFunction
        return function.apply(rows, self.weight, None, self.config)


@cache
def _add_cpu_kernel() -> None:
    """On a machine with a GPU, torchao uses an operator that has a Triton kernel and no other."""

    @torch.library.register_kernel("torchao::scaled_int8_mm", "cpu")
    def multiply(left: Tensor, right: Tensor, row_scale: Tensor, column_scale: Tensor) -> Tensor:
        return torch._int_mm(left, right) * column_scale.view(-1) * row_scale.view(-1, 1)


def convert(
    model: nn.Module, include: Patterns, exclude: Patterns, grad_input: bool, grad_weight: bool
) -> surgery.Replacement:
    config = ao.Int8MixedPrecisionTrainingConfig(grad_input=grad_input, grad_weight=grad_weight)
    if has_triton():
        _add_cpu_kernel()

    def build(layer: Any) -> nn.Module:
        new = Int8MatmulLinear(*surgery.features(layer), bias=False, device="meta", config=config)
        return surgery.adopt(new, layer)

    converter = surgery.Converter(build, lambda layer: why_not_aligned(layer, MULTIPLE, "int8"))
    return surgery.swap(model, "int8-ao", surgery.is_linear, converter, include, exclude)
