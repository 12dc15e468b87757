"""Replacing linear layers and embeddings by the kinds on the layers axis."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from optlab.nn import surgery
from optlab.nn.bitlinear import BitLinear
from optlab.nn.patterns import Patterns
from optlab.nn.qat import QATLinear
from optlab.nn.surgery import Converter, Replacement

_BLOCK_SIZES = (64, 128, 256, 512, 1024, 2048, 4096)


def replace_linear(
    model: nn.Module,
    kind: str,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    **options: Any,
) -> Replacement:
    """Replace the model's linear layers in place, and say which were skipped and why.

    Values, bias, dtype, device, frozen flags, ties and hooks carry over. Build the optimizer
    afterwards. `include` and `exclude` are module names or patterns, such as `attn` or `blocks.0`.

    | kind | Options |
    |---|---|
    | int8 | trainable (default: as the weight is), threshold, device |
    | nf4 | block_size, double_quant, device; the weight is frozen |
    | bitnet | norm, eps |
    | qat-int8 | bits, activation_bits, group_size, rounding, start_step |

    With `device`, each weight moves there as it is quantized, so a model that only fits once
    quantized can start on the CPU. Move the rest afterwards, with `model.to(device)`.
    """
    converter = _converter(_LINEAR, kind, options)
    if converter is None:
        return Replacement(kind, (), {})

    veto = partial(linear_veto, model, kind)
    return surgery.swap(model, kind, surgery.is_linear, converter, include, exclude, veto)


def linear_veto(model: nn.Module, kind: str, names: list[str]) -> str | None:
    """Why the linear with these names cannot become this kind, or None."""
    parent = model.get_submodule(names[0].rpartition(".")[0])
    # T5 and its relatives make an exception for int8, and none for nf4's uint8.
    if kind == "nf4" and names[0].endswith(".wo") and "ActDense" in type(parent).__name__:
        return "the model casts this layer's input to the weight's dtype, which would be uint8"
    return None


def replace_embedding(
    model: nn.Module,
    kind: str,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    **options: Any,
) -> Replacement:
    """Replace the model's embeddings in place, as `replace_linear` does for linear layers.

    `bnb-embedding` makes bitsandbytes' optimizers keep 32-bit state for the embedding, and changes
    nothing under any other optimizer. Its option `stable=True` adds a LayerNorm to the output.
    """
    converter = _converter(_EMBEDDING, kind, options)
    if converter is None:
        return Replacement(kind, (), {})
    return surgery.swap(model, kind, surgery.is_embedding, converter, include, exclude)


def convert_linear(layer: nn.Module, kind: str, **options: Any) -> nn.Module:
    """The replacement of one nn.Linear or Hugging Face Conv1D. It cannot see ties."""
    if not surgery.is_linear(layer):
        raise ValueError(f"layer must be a linear layer, not {type(layer).__name__}")
    return _convert(layer, kind, _converter(_LINEAR, kind, options))


def convert_embedding(layer: nn.Module, kind: str, **options: Any) -> nn.Module:
    """The replacement of one nn.Embedding, sharing its weight."""
    if not surgery.is_embedding(layer):
        raise ValueError(f"layer must be an embedding, not {type(layer).__name__}")
    return _convert(layer, kind, _converter(_EMBEDDING, kind, options))


def _convert(layer: nn.Module, kind: str, converter: Converter | None) -> nn.Module:
    if converter is None:
        return layer
    if reason := surgery.why_not_plain(layer) or converter.obstacle(layer):
        raise ValueError(f"layer cannot become {kind}: {reason}")
    return surgery.convert(layer, converter)


def _converter(
    kinds: Mapping[str, Callable[..., Any]], kind: str, options: dict[str, Any]
) -> Converter | None:
    if kind not in kinds:
        other = "replace_embedding" if kinds is _LINEAR else "replace_linear"
        hint = f" ({kind} is for {other})" if kind in _LINEAR or kind in _EMBEDDING else ""
        raise ValueError(f"kind must be one of {', '.join(kinds)}, not {kind!r}{hint}")
    make = kinds[kind]  # one of our layers, or a function that returns a Converter
    ours = isinstance(make, type)
    arguments = inspect.signature(make).parameters.values()
    known = [each.name for each in arguments if not ours or each.kind is each.KEYWORD_ONLY]
    for name in options:
        if name not in known:
            raise ValueError(
                f"{kind} has no option {name!r}; it takes {', '.join(known) or 'none'}"
            )
    return _sharing(make, **options) if ours else make(**options)


def _plain() -> None:
    return None


def _sharing(kind: Callable[..., nn.Module], **options: Any) -> Converter:
    """For our own layers, which keep the Parameters that they are given."""

    def make(inputs: int, outputs: int) -> nn.Module:
        return kind(inputs, outputs, bias=False, device="meta", **options)

    make(1, 1)  # A bad option is refused even when no layer is replaced.
    return Converter(lambda layer: surgery.adopt(make(*surgery.features(layer)), layer))


def _why_not_packable(layer: Any) -> str | None:
    if layer.weight.is_meta:
        return "its weight is on the meta device and has no values to quantize; load it first"
    if layer.weight.element_size() > 4:
        return "bitsandbytes has no float64 kernels"
    return None


def _int8(
    trainable: bool | None = None, threshold: float = 0.0, device: torch.device | str | None = None
) -> Converter:
    if not threshold >= 0:
        raise ValueError(f"threshold must be 0 or more, not {threshold!r}")
    from optlab.nn import bnb_layers

    def frozen(layer: Any) -> bool:
        return not (layer.weight.requires_grad if trainable is None else trainable)

    def obstacle(layer: Any) -> str | None:
        return None if layer.weight.is_meta and not frozen(layer) else _why_not_packable(layer)

    def build(layer: nn.Module) -> nn.Module:
        return bnb_layers.int8_linear(
            layer, trainable=not frozen(layer), threshold=threshold, device=device
        )

    return Converter(build, obstacle, repacks=frozen)


def _nf4(
    block_size: int = 64, double_quant: bool = True, device: torch.device | str | None = None
) -> Converter:
    if block_size not in _BLOCK_SIZES:
        raise ValueError(f"block_size must be one of {_BLOCK_SIZES}, not {block_size!r}")
    from optlab.nn import bnb_layers

    def build(layer: nn.Module) -> nn.Module:
        return bnb_layers.nf4_linear(
            layer, block_size=block_size, double_quant=double_quant, device=device
        )

    return Converter(build, _why_not_packable, repacks=lambda layer: True)


def _bnb_embedding(stable: bool = False) -> Converter:
    from optlab.nn import bnb_layers

    def obstacle(layer: Any) -> str | None:
        return "bitsandbytes' optimizers take no sparse gradients" if layer.sparse else None

    return Converter(lambda layer: bnb_layers.embedding(layer, stable=stable), obstacle)


_LINEAR: dict[str, Callable[..., Any]] = {
    "plain": _plain,
    "int8": _int8,
    "nf4": _nf4,
    "bitnet": BitLinear,
    "qat-int8": QATLinear,
}
_EMBEDDING: dict[str, Callable[..., Any]] = {
    "plain": _plain,
    "bnb-embedding": _bnb_embedding,
}
LINEAR_KINDS = tuple(_LINEAR)
EMBEDDING_KINDS = tuple(_EMBEDDING)
