"""Transformer Engine's FP8 layers. Importing this module imports Transformer Engine."""

from functools import partial
from typing import Any, NamedTuple

import torch
import transformer_engine.pytorch as te
from torch import Tensor, nn
from transformer_engine.common import recipe as recipes

from optlab.nn import surgery
from optlab.nn.fp8 import on_aligned_rows, why_not_aligned
from optlab.nn.patterns import Patterns


class _Recipe(NamedTuple):
    name: str
    check: str
    multiple: int


RECIPES = {
    "current": _Recipe("Float8CurrentScaling", "is_fp8_available", 16),
    "delayed": _Recipe("DelayedScaling", "is_fp8_available", 16),
    "block": _Recipe("Float8BlockScaling", "is_fp8_block_scaling_available", 128),
    "mxfp8": _Recipe("MXFP8BlockScaling", "is_mxfp8_available", 32),
}


class TELinear(te.Linear):
    """Transformer Engine's layer, for any count of tokens. It remembers its recipe."""

    fp8_settings: tuple[Any, int]

    def forward(self, input: Tensor, **kwargs: Any) -> Tensor:
        return on_aligned_rows(partial(super().forward, **kwargs), input, self.fp8_settings[1])

    def fp8_context(self) -> Any:
        return te.autocast(enabled=True, recipe=self.fp8_settings[0])

    def get_extra_state(self) -> Tensor:
        """Delayed scaling's scales and histories as one fp32 vector, empty before the first pass.

        The library stores a pickle, which it refuses to load from release 2.18 on.
        """
        if "scaling_fwd" not in self.fp8_meta:
            return torch.empty(0)
        return torch.cat([each.flatten().cpu() for each in self._scaling_tensors()])

    def set_extra_state(self, state: Tensor) -> None:
        if state is None or state.dtype != torch.float32:  # the library's own format
            super().set_extra_state(state)
        elif state.numel():
            self.fp8_meta.update(recipe=self.fp8_settings[0], num_gemms=1)
            self.init_fp8_meta_tensors(self.fp8_settings[0])
            tensors = self._scaling_tensors()
            sizes = [each.numel() for each in tensors]
            if sum(sizes) != state.numel():
                raise ValueError("these FP8 scales were saved with another amax_history_len")
            # In place, because the library's list of what to update holds these very tensors.
            for tensor, saved in zip(tensors, state.split(sizes), strict=True):
                tensor.copy_(saved.view_as(tensor))

    def _scaling_tensors(self) -> list[Tensor]:
        states = (self.fp8_meta["scaling_fwd"], self.fp8_meta["scaling_bwd"])
        return [tensor for state in states for tensor in (state.scale, state.amax_history)]


class StatelessTELinear(TELinear):
    """For recipes with nothing to save: no `_extra_state`, so plain models' checkpoints load."""

    get_extra_state = nn.Module.get_extra_state
    set_extra_state = nn.Module.set_extra_state


def convert(
    model: nn.Module,
    include: Patterns,
    exclude: Patterns,
    recipe: str = "current",
    **settings: Any,
) -> surgery.Replacement:
    if recipe not in RECIPES:
        raise ValueError(f"recipe must be one of {', '.join(RECIPES)}, not {recipe!r}")
    name, check, multiple = RECIPES[recipe]
    if reason := why_unavailable(check):
        raise NotImplementedError(f"Transformer Engine cannot run {recipe} scaling here: {reason}")
    # Built once and outside any compiled code, where building one is an error.
    built = _build_recipe(name, settings)
    kind = TELinear if recipe == "delayed" else StatelessTELinear

    def build(layer: Any) -> nn.Module:
        # By keyword: the third positional argument is sequence_parallel, not bias.
        new = kind(
            *surgery.features(layer),
            bias=layer.bias is not None,
            params_dtype=layer.weight.dtype,
            device="meta" if layer.weight.is_meta else layer.weight.device,
            init_method=_leave_empty,
        )
        new.fp8_settings = (built, multiple)
        return surgery.adopt(new, layer)

    def veto(names: list[str]) -> str | None:
        if recipe == "delayed" and len(names) > 1:
            return "it is shared, and delayed scaling allows one call per forward pass"
        return None

    converter = surgery.Converter(build, lambda layer: why_not_aligned(layer, multiple))
    return surgery.swap(model, "fp8-te", surgery.is_linear, converter, include, exclude, veto)


def why_unavailable(check: str) -> str | None:
    if not _has_cuda():  # The library's checks query the current device, and fail without one.
        return "it needs a CUDA device"
    available, reason = getattr(te, check)(return_reason=True)
    return None if available else reason


def _has_cuda() -> bool:
    return torch.cuda.is_available()


def _build_recipe(name: str, settings: dict[str, Any]) -> Any:
    kind = getattr(recipes, name)
    # The recipes are pydantic dataclasses, which drop an unknown keyword silently.
    for key in settings:
        if key not in kind.__dataclass_fields__:
            raise ValueError(f"{name} has no option {key!r}")
    if isinstance(text := settings.get("fp8_format"), str):
        if text.lower() not in ("hybrid", "e4m3"):
            raise ValueError(f"fp8_format must be 'hybrid' or 'e4m3', not {text!r}")
        settings = settings | {"fp8_format": recipes.Format[text.upper()]}
    return kind(**settings)


def _leave_empty(weight: Tensor) -> None:
    """The default would draw random weights, and so shift the dropout masks of a seeded run."""
