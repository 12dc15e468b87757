"""Which of a model's tensors Muon updates, and the matrices that each of them holds."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from optlab.nn.roles import find_head, find_roles, written_name
from optlab.nn.surgery import is_conv1d
from optlab.optim.groups import ParamGroup, split_by_decay

_QKV = ("qkv", "qkv_proj", "to_qkv", "c_attn", "Wqkv", "W_pack", "in_proj_weight")
_GATE_UP = ("gate_up_proj", "gate_up", "w12", "w13", "input_linear")
# Filters that read fewer channels are depthwise or look at pixels. Both do better under AdamW.
_LEAST_CHANNELS = 4


class Layout(NamedTuple):
    """How a tensor holds its matrices. The fields are keys of a parameter group.

    Dimensions after a matrix's first are flattened, which turns a filter into a matrix.
    """

    #: The first dimension counts matrices, as in a layer of experts.
    stacked: bool = False
    #: A matrix is stored as inputs by outputs, unlike nn.Linear's.
    transposed: bool = False
    #: The outputs of each matrix that is fused into it. The pattern repeats if they interleave.
    split: tuple[int, ...] = ()

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "Layout":
        stacked, transposed, split = (group.get(key) for key in cls._fields)
        sizes = split or ()
        if not isinstance(sizes, tuple | list) or any(type(x) is not int or x < 1 for x in sizes):
            raise ValueError(f"split must be a tuple of whole numbers above zero; got {split!r}")
        return cls(bool(stacked), bool(transposed), tuple(sizes))

    def sizes(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """The number of stored matrices, and the outputs and inputs of each."""
        count, first, *rest = shape if self.stacked else (1, *shape)
        return (
            (count, math.prod(rest), first) if self.transposed else (count, first, math.prod(rest))
        )

    def outputs(self, shape: Sequence[int]) -> list[int]:
        """The outputs of each part of a stored matrix."""
        total = self.sizes(shape)[1]
        return [total // sum(self.split) * each for each in self.split] or [total]

    def parts(self, tensor: Tensor) -> Sequence[Tensor]:
        """Views of a contiguous tensor: one for each part, with the stored matrices first."""
        count, outputs, inputs = self.sizes(tensor.shape)
        split = self.split or (outputs,)
        if self.transposed:
            return tensor.view(count, inputs, -1, sum(split)).split_with_sizes(split, 3)
        return tensor.view(count, -1, sum(split), inputs).split_with_sizes(split, 2)

    def check(self, shape: Sequence[int]) -> None:
        if len(shape) < 2 + self.stacked:
            needed = "stacked needs 3-D" if self.stacked else "use_muon needs 2-D"
            raise ValueError(f"{needed} parameters or larger; got one of shape {tuple(shape)}")
        outputs = self.sizes(shape)[1]
        if self.split and outputs % sum(self.split):
            raise ValueError(
                f"split must be sizes whose sum divides the {outputs} outputs "
                f"of a parameter of shape {tuple(shape)}; got {self.split}"
            )

    def describe(self, shape: Sequence[int]) -> str:
        count, outputs, inputs = self.sizes(shape)
        text = " + ".join(f"{each} x {inputs}" for each in self.outputs(shape))
        notes = {
            f"for each of {count}": self.stacked,
            "transposed": self.transposed,
            "interleaved": 0 < sum(self.split) < outputs,
            "flattened": len(shape) > 2 + self.stacked,
        }
        return ", ".join([f"Muon on {text}", *(note for note, holds in notes.items() if holds)])


def find_layouts(model: nn.Module) -> dict[Tensor, Layout]:
    """The hidden weights. Embeddings and output layers are left out, as Muon's authors advise."""
    hidden = set(find_roles(model)["matrices"])
    modules = {written_name(path): module for path, module in model.named_modules()}
    layouts: dict[Tensor, Layout] = {}
    for path, module in modules.items():
        for name, param in module.named_parameters(recurse=False):
            if param in hidden and "bias" not in name:
                layer = path.removesuffix(".base_layer")
                parent, _, own = layer.rpartition(".")
                owner = (modules[parent], own) if name == "weight" else (module, name)
                if (layout := _layout(param, module, path, *owner)) is not None:
                    layouts.setdefault(param, layout)
    return layouts


def _layout(
    param: Tensor, module: nn.Module, path: str, owner: nn.Module, name: str
) -> Layout | None:
    """`name` is what `owner` calls the layer, or the tensor if it belongs to no layer."""
    kind = type(module).__name__
    if isinstance(module, _ConvNd) or param.ndim > 3:
        return Layout() if param.shape[1] >= _LEAST_CHANNELS and len(param) > 1 else None
    stacked = param.ndim == 3
    if stacked and "expert" not in f"{path}.{kind}".lower():
        return None
    declared = getattr(module, "is_transposed", kind.endswith("Llama4TextExperts"))
    layout = Layout(stacked, is_conv1d(module) or (stacked and bool(declared)))
    _, outputs, inputs = layout.sizes(param.shape)
    split: tuple[int, ...] = ()
    if name in _GATE_UP:
        split = (outputs // 2,) * 2 if getattr(module, "is_concatenated", True) else (1, 1)
    elif name in _QKV or name == "query_key_value":
        split = _qkv_split(owner, name, outputs, inputs)
    fits = split and min(split) > 0 and outputs % sum(split) == 0
    return layout._replace(split=split) if fits else layout


def _qkv_split(attention: nn.Module, name: str, outputs: int, inputs: int) -> tuple[int, ...]:
    def number(*names: str) -> int:
        values = (getattr(attention, each, None) for each in names)
        return next((value for value in values if isinstance(value, int)), 0)

    head = number("head_dim", "head_size")
    key_heads = number("num_key_value_heads", "num_kv_heads", "kv_heads")
    if number("is_cross_attention"):  # It holds keys and values alone.
        return (outputs // 2,) * 2
    if number("mp_num"):  # CodeGen
        return (outputs // (3 * number("mp_num")),) * 3
    # GPT-NeoX, BLOOM, Falcon and GPTBigCode keep each key and value beside their queries.
    if name == "query_key_value" or hasattr(attention, "multi_query"):
        return (outputs // key_heads - 2 * head if key_heads else head, head, head)
    keys = key_heads * head
    if not keys:
        grouped = inputs < outputs < 3 * inputs and 2 * inputs % (outputs - inputs) == 0
        keys = (outputs - inputs) // 2 if grouped else outputs // 3 * (outputs % 3 == 0)
    return (outputs - 2 * keys, keys, keys)


def compact_muon_groups(model: nn.Module, **_options: Any) -> list[ParamGroup]:
    """The groups that `CompactMuon` makes of a model."""
    return group_by_layout(model, find_layouts(model))


def group_by_layout(model: nn.Module, layouts: Mapping[Tensor, Layout]) -> list[ParamGroup]:
    """A group with `use_muon` for each layout, and then AdamW's groups with and without decay."""
    muon: dict[Layout, list[Tensor]] = {}
    for param in model.parameters():
        if param.requires_grad and param in layouts:
            muon.setdefault(layouts[param], []).append(param)
    if not muon:
        raise ValueError(
            "Muon needs a hidden 2-D weight or filter, and this model has none. Use adamw."
        )
    groups = [
        {"params": params, "use_muon": True} | {k: v for k, v in layout._asdict().items() if v}
        for layout, params in muon.items()
    ]
    rest = split_by_decay((param for param in model.parameters() if param not in layouts), model)
    return groups + [group | {"use_muon": False} for group in rest]


def warn_of_unknown_head(optimizer: str, model: nn.Module | None, stacklevel: int = 3) -> None:
    """`model` is None where an optimizer was given bare parameters."""
    if model is None:
        text = (
            "cannot tell embeddings and the output layer from hidden matrices without the model, "
            "so Muon updates them too. Pass the model."
        )
    elif find_head(model) is None:
        text = "recognised no output layer, so Muon may update it too. Name that module head."
    else:
        return
    warnings.warn(f"{optimizer} {text}", stacklevel=stacklevel)


def describe_groups(groups: Sequence[ParamGroup], names: Mapping[Any, str]) -> dict[str, str]:
    """What updates each tensor, in the order of `names`. Others go by their place in the groups."""
    found: dict[Tensor, tuple[str, str]] = {}
    for number, group in enumerate(groups):
        for index, param in enumerate(group["params"]):
            name = group["param_names"][index] if "param_names" in group else f"{number}.{index}"
            text = Layout.of(group).describe(param.shape) if group["use_muon"] else "AdamW"
            found[param] = names.get(param, name), text
    return dict(found[param] for param in dict.fromkeys([*names, *found]) if param in found)
