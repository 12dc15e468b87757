"""torchao's float8 training. Importing this module imports torchao."""

import dataclasses
from typing import Any

from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_linear import Float8Linear

from optlab.nn import surgery
from optlab.nn.fp8 import on_aligned_rows, why_not_aligned
from optlab.nn.patterns import Patterns

RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")
MULTIPLE = 16


class AOLinear(Float8Linear):
    """torchao's layer, for any count of tokens and under any device's autocast."""

    @property
    def emulated(self) -> bool:
        return bool(self.config.emulate)

    def forward(self, input: Tensor) -> Tensor:
        return on_aligned_rows(super().forward, surgery.autocast_input(input), MULTIPLE)

    def fp8_context(self) -> None:
        """Scales are computed in each call, so there is no context to enter."""


def convert(
    model: nn.Module,
    include: Patterns,
    exclude: Patterns,
    recipe: str = "tensorwise",
    emulate: bool | None = None,
    **unknown: Any,
) -> surgery.Replacement:
    if unknown:
        raise ValueError(f"fp8-ao has no option {next(iter(unknown))!r}; it takes recipe, emulate")
    if recipe not in RECIPES:
        raise ValueError(f"recipe must be one of {', '.join(RECIPES)}, mxfp8, not {recipe!r}")
    config = Float8LinearConfig.from_recipe_name(recipe)

    def build(layer: Any) -> nn.Module:
        plain = nn.Linear(*surgery.features(layer), bias=False, device="meta")
        on_cpu = layer.weight.device.type not in ("cuda", "meta")
        settings = dataclasses.replace(config, emulate=on_cpu if emulate is None else emulate)
        # Through the public function, which also works around a fault in inductor's FP8 kernels.
        new = convert_to_float8_training(surgery.adopt(plain, layer), config=settings)
        new.__class__ = AOLinear
        return new

    converter = surgery.Converter(build, lambda layer: why_not_aligned(layer, MULTIPLE))
    return surgery.swap(model, "fp8-ao", surgery.is_linear, converter, include, exclude)
