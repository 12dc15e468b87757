"""torchao's MXFP8 training. Importing this module imports torchao."""

from typing import Any

import torch
from torch import Tensor, nn
from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear, _to_mxfp8_then_scaled_mm
from torchao.quantization.quantize_.common import KernelPreference

from optlab.nn import surgery
from optlab.nn.fp8 import has_mxfp8_kernels, on_aligned_rows, why_not_aligned
from optlab.nn.patterns import Patterns

BLOCK = 32


class MXLinear(MXFP8Linear):
    """torchao's layer, for any count of tokens and any dtype. Its kernels take only bf16."""

    @property
    def emulated(self) -> bool:
        return bool(self.kernel_preference == KernelPreference.EMULATED)

    def forward(self, input: Tensor) -> Tensor:
        x = surgery.autocast_input(input)
        out = on_aligned_rows(self._multiply, x.to(torch.bfloat16), BLOCK).to(x.dtype)
        return out if self.bias is None else out + self.bias.to(x.dtype)

    def _multiply(self, rows: Tensor) -> Tensor:
        return _to_mxfp8_then_scaled_mm(
            rows.contiguous(),
            self.weight.to(rows.dtype).contiguous(),
            self.kernel_preference,
            self.scale_calculation_mode,
            self.wgrad_with_hp,
        )

    def fp8_context(self) -> None:
        """Scales are computed in each call, so there is no context to enter."""


def convert(
    model: nn.Module,
    include: Patterns,
    exclude: Patterns,
    wgrad_with_hp: bool = False,
    emulate: bool | None = None,
    **unknown: Any,
) -> surgery.Replacement:
    if unknown:
        name = next(iter(unknown))
        raise ValueError(f"mxfp8-ao has no option {name!r}; it takes wgrad_with_hp, emulate")

    def build(layer: Any) -> nn.Module:
        emulated = not has_mxfp8_kernels(layer.weight.device) if emulate is None else emulate
        new = MXLinear(
            *surgery.features(layer),
            bias=False,
            device="meta",
            kernel_preference=KernelPreference.EMULATED if emulated else KernelPreference.AUTO,
            wgrad_with_hp=wgrad_with_hp,
        )
        return surgery.adopt(new, layer)

    converter = surgery.Converter(build, lambda layer: why_not_aligned(layer, BLOCK))
    return surgery.swap(model, "mxfp8-ao", surgery.is_linear, converter, include, exclude)
