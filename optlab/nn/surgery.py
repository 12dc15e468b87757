"""Replacing the layers of a built model without losing weights, weight tying or hooks."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import nn

from optlab.nn.patterns import Patterns, checked_patterns, matches

_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_is_full_backward_hook",
)


@dataclass(frozen=True)
class Replacement:
    """What a swap did: the names it replaced, and the reason for each layer it left alone."""

    kind: str
    replaced: tuple[str, ...]
    skipped: dict[str, str]

    def __str__(self) -> str:
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name)
        total = len(self.replaced) + len(self.skipped)
        lines = [f"{self.kind}: replaced {len(self.replaced)} of {total} layers"]
        for reason, names in by_reason.items():
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            lines.append(f"skipped {', '.join(names[:3])}{more}: {reason}")
        return "; ".join(lines)


@dataclass(frozen=True)
class Converter:
    """How one kind of layer is made from a plain one."""

    build: Callable[[nn.Module], nn.Module]
    # Why this kind cannot take a layer, or None.
    obstacle: Callable[[nn.Module], str | None] = lambda layer: None
    # Whether the new layer stores the weight in another form, which ends any tie.
    repacks: Callable[[nn.Module], bool] = lambda layer: False


def is_conv1d(module: nn.Module) -> bool:
    """Hugging Face's Conv1D, which is a linear layer with its weight transposed."""
    return any(
        base.__name__ == "Conv1D" and base.__module__.startswith("transformers.")
        for base in type(module).__mro__
    )


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding)


def features(layer: nn.Module) -> tuple[int, int]:
    """A linear layer's input and output sizes."""
    rows, columns = layer.get_parameter("weight").shape
    return (rows, columns) if is_conv1d(layer) else (columns, rows)


def linear_weight(layer: nn.Module) -> nn.Parameter:
    """The weight as nn.Linear lays it out: the very same Parameter, except for Conv1D."""
    weight = layer.get_parameter("weight")
    if is_conv1d(layer):
        return nn.Parameter(weight.detach().t().contiguous(), weight.requires_grad)
    return weight


def adopt(new: nn.Module, layer: nn.Module) -> nn.Module:
    """Give a linear layer the parameters of the one it replaces."""
    new.weight = linear_weight(layer)
    if layer.bias is not None:
        new.bias = layer.bias
    return new


def autocast_input(x: torch.Tensor) -> torch.Tensor:
    """Cast as autocast would before a matmul, for kernels that autocast does not know."""
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return x.to(torch.get_autocast_dtype(device))
    return x


def why_not_plain(layer: nn.Module) -> str | None:
    """Why a replacement would compute something other than this layer does, or None."""
    weight = layer._parameters.get("weight")
    if weight is None:
        return "its weight is computed by a parametrization or hook, which a swap would drop"
    if isinstance(weight, nn.UninitializedParameter):
        return "it is lazy and has no shape yet; run one forward pass first"
    owner = next(base for base in type(layer).__mro__ if "forward" in vars(base))
    stock = owner in (nn.Linear, nn.Embedding) or (is_conv1d(layer) and owner.__name__ == "Conv1D")
    if not stock or "forward" in vars(layer):
        return f"it is a {type(layer).__name__} with a forward of its own"
    if set(layer._parameters) - {"weight", "bias"} or layer._buffers or layer._modules:
        return "it holds more than a weight and a bias"
    if not weight.is_floating_point():
        return f"its weight is {weight.dtype}, not a real floating type"
    return None


def why_not_called(model: nn.Module, name: str) -> str | None:
    """Why a layer's forward never runs, or None."""
    if isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention):
        return "nn.MultiheadAttention reads its weight and never calls it"
    return None


def convert(layer: nn.Module, converter: Converter) -> nn.Module:
    """Build the replacement, in the same mode and with the same hooks."""
    new = converter.build(layer)
    new.train(layer.training)
    # The same dictionaries, so that the handles a user holds still remove their hooks.
    vars(new).update({name: vars(layer)[name] for name in _HOOKS if name in vars(layer)})
    return new


def aliases(model: nn.Module, wanted: Callable[[nn.Module], bool]) -> list[list[str]]:
    """Every name of each wanted module. A shared module has several."""
    found = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if name and wanted(module):
            found[id(module)].append(name)
    return list(found.values())


def disable_fast_paths(model: nn.Module, changed: list[str]) -> None:
    """Make torch's encoders call the changed layers.

    In evaluation they hand the raw weights to one fused kernel, which would skip the new layers.
    """
    for name, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, nn.TransformerEncoderLayer | nn.TransformerEncoder):
            continue
        if any(not name or layer.startswith(f"{name}.") for layer in changed):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0


def swap(
    model: nn.Module,
    kind: str,
    wanted: Callable[[nn.Module], bool],
    converter: Converter,
    include: Patterns = None,
    exclude: Patterns = None,
    veto: Callable[[list[str]], str | None] = lambda names: None,
) -> Replacement:
    """Replace the wanted layers in place. `veto` sees all the names of a layer."""
    if wanted(model):
        raise ValueError(
            "model is itself a single layer, which cannot be replaced in place; "
            "wrap it in nn.Sequential, or use convert_linear or convert_embedding"
        )
    included = checked_patterns(model, "include", include)
    excluded = checked_patterns(model, "exclude", exclude)
    ties = _ties(model)

    def reason_to_skip(names: list[str]) -> str | None:
        layer = model.get_submodule(names[0])
        if any(matches(name, excluded) for name in names):
            return "excluded"
        if include is not None and not any(matches(name, included) for name in names):
            return "not included"
        if any(part.startswith("lora_") for part in names[0].split(".")):
            return "it is part of an adapter"
        for name in names:
            if reason := why_not_called(model, name):
                return reason
        if reason := why_not_plain(layer) or converter.obstacle(layer) or veto(names):
            return reason
        if converter.repacks(layer) or is_conv1d(layer):
            holders = ties[_identity(layer.get_parameter("weight"))]
            if others := [name for name, holder in holders if holder != id(layer)]:
                return f"its weight is tied to {others[0]}, and converting it would end the tie"
        return None

    # Decide first and hold names only: each old weight is then freed as soon as it is replaced.
    verdicts = [(names, reason_to_skip(names)) for names in aliases(model, wanted)]
    chosen = [names for names, reason in verdicts if reason is None]
    for names in chosen:
        new = convert(model.get_submodule(names[0]), converter)
        for name in names:
            model.set_submodule(name, new)
    disable_fast_paths(model, [name for names in chosen for name in names])
    skipped = {names[0]: reason for names, reason in verdicts if reason}
    return Replacement(kind, tuple(names[0] for names in chosen), skipped)


def _identity(weight: torch.Tensor) -> Hashable:
    """Equal for tied weights, whether they share the Parameter or only its memory."""
    if type(weight) is not nn.Parameter or weight.is_meta or not weight.numel():
        return id(weight)
    return weight.device, weight.data_ptr()


def _ties(model: nn.Module) -> dict[Hashable, list[tuple[str, int]]]:
    holders = defaultdict(list)
    for prefix, module in model.named_modules():
        for name, weight in module.named_parameters(prefix, recurse=False):
            holders[_identity(weight)].append((name, id(module)))
    return holders
