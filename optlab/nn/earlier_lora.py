"""Loading LoRA weights from releases that treated the head otherwise.

Those put adapters inside a head of several layers, and froze a classifier's new head.
Where the earlier rule differs from today's, the model remembers it, and goes back to it when it is
given weights that were saved so.
"""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from optlab.nn.roles import find_blocks
from optlab.nn.surgery import Replacement

_KEY = "_earlier_lora"
_HEAD_KEY = "_earlier_frozen_head"
_HEAD_NAMES = ("head", "lm_head", "classifier", "score", "fc", "output")


def earlier_heads(model: nn.Module) -> list[str]:
    """Stored weights depend on this rule, so it must not follow `find_heads`."""
    declared = getattr(model, "get_output_embeddings", lambda: None)()
    inner = {id(module) for block in find_blocks(model) for module in block.modules()}
    outer = {name: module for name, module in model.named_modules() if id(module) not in inner}
    named = [
        name
        for name, module in outer.items()
        if name.rpartition(".")[2] in _HEAD_NAMES and hasattr(module, "out_features")
    ]
    return [name for name, module in outer.items() if module is declared] or named[-1:]


def remember(model: nn.Module, report: Replacement, move: Callable[[nn.Module], None]) -> None:
    """`move` gives the model the adapters of `report`, the earlier rule's choice."""
    vars(model)[_KEY] = report, move
    model.register_load_state_dict_pre_hook(_before_loading)


def remember_frozen(model: nn.Module, head: list[nn.Parameter]) -> None:
    """`head` trains today, and the earlier rule froze it."""
    vars(model)[_HEAD_KEY] = head
    model.register_load_state_dict_pre_hook(_freeze_unsaved_head)


def had_frozen_head(model: nn.Module) -> bool:
    return _HEAD_KEY in vars(model)


def freeze_head(model: nn.Module) -> None:
    for parameter in vars(model).pop(_HEAD_KEY):
        parameter.requires_grad_(False)


def had_other_adapters(model: nn.Module) -> bool:
    return _KEY in vars(model)


def adopt_saved_adapters(model: nn.Module, keys: Iterable[str]) -> Replacement | None:
    """Go back to the earlier adapters if a state with these keys has them, and return them."""
    if not had_other_adapters(model):
        return None
    report, move = vars(model)[_KEY]
    saved = {id(_layer(model, key.partition(".lora_A.")[0])) for key in keys if ".lora_A." in key}
    if saved != {id(_layer(model, name)) for name in report.replaced}:
        return None
    del vars(model)[_KEY]
    move(model)
    warnings.warn(
        "These weights come from an optlab that chose other layers for LoRA, and the model now "
        "has those adapters. Build its optimizer after loading them.",
        stacklevel=2,
    )
    return report


def _layer(model: nn.Module, name: str) -> nn.Module | None:
    """Layers are compared, and not names, since a shared layer has several."""
    try:
        return model.get_submodule(name)
    except AttributeError:
        return None


def _before_loading(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    adopt_saved_adapters(model, (key[len(prefix) :] for key in state if key.startswith(prefix)))


def _freeze_unsaved_head(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `lora_state_dict` holds all that trained, so an optimizer saved with it lacks the head."""
    keys = [key[len(prefix) :] for key in state if key.startswith(prefix)]
    if not any(".lora_" in key for key in keys) or any(".base_layer." in key for key in keys):
        return
    head = {id(param) for param in vars(model).get(_HEAD_KEY, ()) if param.requires_grad}
    names = [name for name, param in model.named_parameters() if id(param) in head]
    if names and set(names).isdisjoint(keys):
        freeze_head(model)
        warnings.warn(
            f"These adapters were saved without the head ({names[0]}), which is now frozen as it "
            "was then. To train it, call requires_grad_() on it. Build the optimizer after that.",
            stacklevel=2,
        )
