"""Finding the parts of a model that techniques treat specially: repeated blocks, and the head."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

_HEAD_NAMES = ("head", "lm_head", "classifier", "score", "fc", "output")


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The model's repeated blocks, outermost only, each once, in the order of registration.

    A block has parameters and modules of its own. It is a member of an nn.ModuleList, or one of
    several of its class in an nn.Sequential or nn.ModuleDict. Where there are none, siblings of one
    class (`self.block1`, `self.block2`) count. An encoder-decoder gives the blocks of both stacks.
    """
    found = list(_search(model, anywhere=False)) or list(_search(model, anywhere=True))
    return list(dict.fromkeys(found))


def find_head(model: nn.Module) -> str | None:
    """The name of the output layer: the one a Hugging Face model declares, or one named as such."""
    declared = getattr(model, "get_output_embeddings", lambda: None)()
    inner = {id(module) for block in find_blocks(model) for module in block.modules()}
    outer = [(name, module) for name, module in model.named_modules() if id(module) not in inner]
    for name, module in outer:
        if module is declared:
            return name
    for name, module in reversed(outer):
        if name.rpartition(".")[2] in _HEAD_NAMES and hasattr(module, "out_features"):
            return name
    return None


def _search(parent: nn.Module, *, anywhere: bool) -> Iterator[nn.Module]:
    children = [child for child in parent._modules.values() if child is not None]
    counts = Counter(_class(child) for child in children)
    repeats_count = anywhere or isinstance(parent, nn.Sequential | nn.ModuleDict)
    for child in children:
        listed = isinstance(parent, nn.ModuleList) or (repeats_count and counts[_class(child)] > 1)
        if listed and _is_composite(child):
            yield child
        else:
            yield from _search(child, anywhere=anywhere)


def _class(module: nn.Module) -> str:
    # FSDP2 gives every module that it shards a class of its own.
    return type(module).__name__.removeprefix("FSDP")


def _is_composite(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):  # They are never called.
        return False
    # An adapter or a parametrization gives a single layer children without making it a block.
    children = set(module._modules) - {"parametrizations"}
    has_parameters = next(module.parameters(), None) is not None
    return bool(children) and "base_layer" not in children and has_parameters
