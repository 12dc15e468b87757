"""The roles of a model's parts: its repeated blocks, its head and its embeddings.

Muon, LoRA, FP8, the layer swaps and parameter groups all ask here.
"""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from optlab.nn.surgery import is_conv1d

_HEAD_NAMES = ("head", "classifier", "score", "qa_outputs")
_AMBIGUOUS_HEAD_NAMES = ("fc", "output")  # Hidden layers have these names too.
# Where torch.compile, checkpointing and peft keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
_ADAPTED = ("base_layer", "original_module")


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The model's repeated blocks, outermost only, each once, in the order of registration.

    A block has parameters and modules of its own. It is a member of an nn.ModuleList, or one of
    several of its class in an nn.Sequential or nn.ModuleDict. Where there are none, siblings of one
    class (`self.block1`, `self.block2`) count. An encoder-decoder gives the blocks of both stacks.
    """
    found = list(_search(model, anywhere=False)) or list(_search(model, anywhere=True))
    return list(dict.fromkeys(found))


def find_head(model: nn.Module) -> str | None:
    """The name of the output layer: the one a Hugging Face model declares, or one named as such.

    It may be a module of several layers. Of several heads, this is the declared one or the last.
    """
    return next(reversed(find_heads(model)), None)


def find_heads(model: nn.Module) -> list[str]:
    """The names of all output layers, with the main one last."""
    declared = getattr(_unwrapped(model), "get_output_embeddings", lambda: None)()
    inner = {id(x) for block in find_blocks(model) for x in block.modules() if x is not block}
    outer = {name: x for name, x in model.named_modules() if name and id(x) not in inner}
    linears = dict(_linear_layers(model))
    main = [name for name, module in outer.items() if module is declared]
    heads: list[str] = []
    for name in outer:
        own = name.rpartition(".")[2]
        if own not in _HEAD_NAMES + _AMBIGUOUS_HEAD_NAMES and not own.endswith("_head"):
            continue
        layers = [each for each in linears if is_inside(each, name)]
        if not layers or any(is_inside(name, x) or is_inside(x, name) for x in heads + main):
            continue
        if own in _AMBIGUOUS_HEAD_NAMES:
            later = list(linears)[list(linears).index(layers[-1]) + 1 :]
            width = _features(linears[layers[-1]])[1]
            if any(_features(linears[each])[0] == width for each in later if each in outer):
                continue
        # A "classifier" that holds every linear layer is the network, and ends in the head.
        heads.append(layers[-1] if len(layers) == len(linears) else name)
    return heads + main


def find_roles(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """The parameters that are `embeddings`, `head`, `matrices` and `vectors`, in the model's order.

    `vectors` are the biases, the norms' parameters and all else below two dimensions. `matrices`
    are whatever has no other role, convolution kernels included. A tied weight is both embeddings
    and head, and the head's bias both head and vectors. An adapter has the role of its layer.
    """
    vectors = bias_and_norm_ids(model) | {id(p) for p in model.parameters() if p.ndim < 2}
    head = {id(p) for name in find_heads(model) for p in model.get_submodule(name).parameters()}
    embeddings = {id(param) for param in _embedding_parameters(model)} - vectors
    matrices = {id(param) for param in model.parameters()} - embeddings - head - vectors
    roles = {"embeddings": embeddings, "head": head, "matrices": matrices, "vectors": vectors}
    return {role: [p for p in model.parameters() if id(p) in ids] for role, ids in roles.items()}


def bias_and_norm_ids(model: nn.Module) -> set[int]:
    """The `id` of every bias, and of every parameter of a normalisation layer."""
    return {
        id(param)
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False)
        if _is_norm(module) or name == "bias"
    }


def is_inside(name: str, parent: str) -> bool:
    """Whether a dotted name is `parent` or that of one of its descendants."""
    return f"{name}.".startswith(f"{parent}.")


def written_name(name: str) -> str:
    """A dotted name without the parts that torch.compile and checkpointing put into it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def _is_norm(module: nn.Module) -> bool:
    # Libraries define their own normalisation layers, so ask the name.
    name = type(module).__name__.lower()
    named = "norm" in name and "parametrized" not in name
    return named and not module._modules and not hasattr(module, "in_features")


def _unwrapped(module: nn.Module, keys: tuple[str, ...] = _WRAPPED) -> nn.Module:
    if isinstance(module, DataParallel | DistributedDataParallel):
        return _unwrapped(module.module, keys)
    inner = next((module._modules[key] for key in keys if key in module._modules), None)
    return module if inner is None else _unwrapped(inner, keys)


def _linear_layers(parent: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each linear layer of any library, under the name of its outermost wrapper."""
    for name, child in parent.named_children():
        layer = _unwrapped(child, _WRAPPED + _ADAPTED)
        holds_layers = any(hasattr(each, "out_features") for each in layer.children())
        if is_conv1d(layer) or (hasattr(layer, "out_features") and not holds_layers):
            yield prefix + name, layer
        else:
            yield from _linear_layers(child, f"{prefix}{name}.")


def _features(layer: nn.Module) -> tuple[object, object]:
    if is_conv1d(layer):
        return tuple(layer.get_parameter("weight").shape)  # type: ignore[return-value]
    return getattr(layer, "in_features", None), layer.out_features


def _embedding_parameters(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        if isinstance(_unwrapped(module, _ADAPTED), nn.Embedding | nn.EmbeddingBag):
            yield from module.parameters()
        # Learned positions are often a bare parameter, such as `pos_embed`.
        yield from (p for name, p in module.named_parameters(recurse=False) if "emb" in name)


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
