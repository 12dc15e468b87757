"""Choosing the weights that GaLore projects."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from optlab.nn.roles import written_name

Pattern = str | re.Pattern[str]
Targets = Pattern | Iterable[Pattern]

_ATTENTION = re.compile(r"attn|attention|^mha$", re.IGNORECASE)
_MLP = re.compile(r"mlp|ffn|feed_?forward|^ff$", re.IGNORECASE)
_TORCH_BLOCKS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


@dataclass(frozen=True)
class _Layer:
    name: str
    module: nn.Module
    weights: list[Tensor]
    is_linear: bool


def select_weights(model: nn.Module, target_modules: Targets | None) -> list[Tensor]:
    """The trainable matrices to project, each once and in the model's order. Never empty."""
    layers = _layers(model)
    if target_modules is None:
        chosen = _block_linears(model, layers) or _hidden_linears(layers)
        subject = "GaLore's default choice of attention and MLP linears"
    else:
        chosen = _named(model, layers, target_modules)
        subject = f"target_modules={target_modules!r}"
    wanted = {id(weight) for layer in chosen for weight in layer.weights}
    weights: list[Tensor] = [p for p in model.parameters() if id(p) in wanted and p.requires_grad]
    if weights:
        return weights
    cause = "matches only frozen weights" if chosen else "matches nothing in this model"
    names = [layer.name for layer in layers if any(w.requires_grad for w in layer.weights)]
    if not names:
        remedy = "It has no trainable linear or embedding layer, so use another optimizer"
    else:
        shown = ", ".join(name or "'.*'" for name in names[:6]) + (", ..." if names[6:] else "")
        remedy = f"Name linears or embeddings in target_modules ({shown}), or use another optimizer"
    raise ValueError(f"{subject} {cause}. {remedy}")


def _layers(model: nn.Module) -> list[_Layer]:
    found = []
    for name, module in model.named_modules(remove_duplicate=False):
        # Hugging Face's Conv1D and Transformer Engine's Linear do not derive from nn.Linear.
        kinds = {kind.__name__ for kind in type(module).__mro__}
        is_linear = bool(kinds & {"Linear", "Conv1D", "MultiheadAttention"})
        if not is_linear and not kinds & {"Embedding", "EmbeddingBag"}:
            continue
        own = list(module.parameters(recurse=False))
        if nn.utils.parametrize.is_parametrized(module):
            own += module.get_submodule("parametrizations").parameters()
        if weights := [param for param in own if param.ndim == 2]:
            found.append(_Layer(name, module, list(weights), is_linear))
    return found


def _block_linears(model: nn.Module, layers: list[_Layer]) -> list[_Layer]:
    """Linears inside attention or an MLP, or beside attention in a block, as in BERT and OPT."""
    total = len(list(model.parameters()))

    def is_part(module: nn.Module) -> bool:
        # The model itself, under any number of wrappers, also holds the head.
        return len(list(module.parameters())) < total

    def says(kind: re.Pattern[str], name: str, module: nn.Module) -> bool:
        labels = [name.rpartition(".")[2]] + ([type(module).__name__] if is_part(module) else [])
        return any(kind.search(label) and not label.lower().endswith("head") for label in labels)

    def is_block(module: nn.Module) -> bool:
        if isinstance(module, (*_TORCH_BLOCKS, nn.MultiheadAttention)):
            return True
        return is_part(module) and any(says(_ATTENTION, *c) for c in module.named_children())

    inside = {
        id(child)
        for name, module in model.named_modules()
        if says(_ATTENTION, name, module) or says(_MLP, name, module) or is_block(module)
        for child in module.modules()
    }
    return [layer for layer in _plain_linears(layers) if id(layer.module) in inside]


def _hidden_linears(layers: list[_Layer]) -> list[_Layer]:
    """Every linear but the last one.

    Saved states list their parameters by this rule, so it must not follow `optlab.nn.roles`.
    """
    linears = [layer for layer in layers if layer.is_linear]
    if not linears:
        return []
    # An adapter's matrices sit inside the layer that they adapt.
    head = re.split(r"\.(?:lora_|modules_to_save)", linears[-1].name)[0]
    plain = _plain_linears(layers)
    return [layer for layer in plain if not f"{layer.name}.".startswith(f"{head}.")]


def _plain_linears(layers: list[_Layer]) -> list[_Layer]:
    """Linears that share no weight with an embedding."""
    embeddings = {id(w) for layer in layers if not layer.is_linear for w in layer.weights}
    return [layer for layer in layers if embeddings.isdisjoint(map(id, layer.weights))]


def _named(model: nn.Module, layers: list[_Layer], targets: Targets) -> list[_Layer]:
    single = isinstance(targets, str | re.Pattern) or not isinstance(targets, Iterable)
    matches = []
    for target in [targets] if single else targets:  # type: ignore[union-attr]
        if target in ("all-linear", "all_linear"):
            found = _block_linears(model, layers) + _hidden_linears(layers)
        else:
            pattern = _whole_parts(target)
            found = [layer for layer in layers if pattern.search(written_name(layer.name))]
        matches.append((target, found))
    chosen = [layer for _, found in matches for layer in found]
    if chosen and (idle := [target for target, found in matches if not found]):
        warnings.warn(f"target_modules has entries that match nothing: {idle}", stacklevel=4)
    return chosen


def _whole_parts(target: object) -> re.Pattern[str]:
    """Compile a target so that it starts and ends where parts of a dotted name do."""
    if not isinstance(target, str | re.Pattern):
        raise ValueError(f"target_modules must hold names or patterns, not {target!r}")
    try:
        given = re.compile(target)
        body = re.sub(r"^\(\?[aimsux]+\)", "", given.pattern)
        return re.compile(rf"(?<![^.])(?:{body})(?![^.])", given.flags)
    except re.error as error:
        raise ValueError(
            f"target_modules has {target!r}, which is not a regular expression ({error}); "
            "write .* for any text"
        ) from None
