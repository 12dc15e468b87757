"""The GaLore family."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from optlab.catalog.host import Need, cuda
from optlab.catalog.optimizers.bnb import EIGHT_BIT_UPDATE, moment_bytes
from optlab.catalog.optimizers.options import betas, eps, lr, weight_decay
from optlab.catalog.option import Option, Options
from optlab.catalog.technique import OptimizerTechnique, TensorShape
from optlab.catalog.traits import Trait

Shape = tuple[int, ...]


@dataclass(frozen=True)
class _Rank(Option):
    """A whole number, or `auto`."""

    def read(self, value: Any) -> Any:
        return value if value == "auto" else super().read(value)


# lr, scale and update_proj_gap are the authors' pre-training recipe. A fixed rank would be full
# rank in a small model, which saves nothing.
_PROJECTION = (
    lr(0.01)
    | weight_decay(0.0)
    | {
        "rank": _Rank("int", "auto", "auto is a quarter of a matrix's smaller side", minimum=1),
        "update_proj_gap": Option("int", 200, "steps between refreshes of the basis", minimum=1),
        "scale": Option("float", 0.25, "multiplies the update of projected matrices", above=0),
        "proj_type": Option("str", "std", choices=("std", "reverse_std", "right", "left", "full")),
        "svd": Option("str", "exact", choices=("exact", "randomized")),
        "target_modules": Option("strings", help="names or patterns; attention and MLP if unset"),
    }
)
_ADAMW = betas() | eps(1e-6) | {"correct_bias": Option("bool")}
_ADAFACTOR = {
    "eps": Option("floats", length=2, help="floors of the squared gradient and the weight's RMS"),
    "beta1": Option("float", help="keeps a first moment", below=1),
    "clip_threshold": Option("float", above=0),
    "decay_rate": Option("float", minimum=None, below=0),
    "scale_parameter": Option("bool", False, "makes lr relative to each weight's RMS"),
}
_EIGHT_BIT = (
    betas()
    | eps()
    | {
        "min_8bit_size": Option("int", 4096, "smaller moments, after projection, stay fp32"),
        "is_paged": Option("bool", help="pages large moments out to the host; CUDA only"),
    }
)
_Q_GALORE = {
    "proj_quant": Option("bool", True, "quantizes the bases"),
    "proj_bits": Option("int", 4, choices=(2, 4, 8)),
    "proj_group_size": Option("int", 256, minimum=1),
    "cos_threshold": Option("float", 0.4, "mean cosine that widens the gap", minimum=-1, maximum=1),
    "gamma_proj": Option("float", 2.0, "the factor by which the gap widens", minimum=1),
    "queue_size": Option("int", 5, "cosines in that mean", minimum=1),
    "int8_weights": Option("bool", help="stores the projected weights in int8"),
    "weight_group_size": Option("int", minimum=1),
    "stochastic_round": Option("bool", help="of int8 weights; on if unset"),
}


def projected_shapes(shape: Shape, group: Options) -> tuple[Shape, list[Shape]]:
    """The shape of a tensor's moments, and of its bases as (side, rank), the left one first."""
    if group.get("rank") is None or not group.get("project", True) or len(shape) != 2:
        return shape, []
    rows, columns = shape
    rank = max(1, min(shape) // 4) if group["rank"] == "auto" else min(group["rank"], *shape)
    kind = group["proj_type"]
    if kind == "full":
        return (rank, rank), [(rows, rank), (columns, rank)]
    if kind == "right" or kind == ("std" if rows >= columns else "reverse_std"):
        return (rows, rank), [(columns, rank)]
    return (rank, columns), [(rows, rank)]


def _values(shapes: list[Shape]) -> int:
    return sum(map(math.prod, shapes))


def _adamw_bytes(tensor: TensorShape) -> int:
    moment, bases = projected_shapes(tensor.shape, tensor.group)
    return _values([moment, moment, *bases]) * tensor.element_size


def _adafactor_bytes(tensor: TensorShape) -> int:
    moment, bases = projected_shapes(tensor.shape, tensor.group)
    second = [moment] if len(moment) < 2 else [moment[:-1], moment[:-2] + moment[-1:]]
    first = [] if tensor.group.get("beta1") is None else [moment]
    return _values(first + second + bases) * max(4, tensor.element_size)


def _eight_bit_bytes(tensor: TensorShape) -> int:
    moment, bases = projected_shapes(tensor.shape, tensor.group)
    moments = 2 * moment_bytes(math.prod(moment), tensor.group["min_8bit_size"])
    return moments + _values(bases) * tensor.element_size


def _q_galore_bytes(tensor: TensorShape) -> int:
    group = tensor.group
    moment, bases = projected_shapes(tensor.shape, group)
    total = 2 * moment_bytes(math.prod(moment), group["min_8bit_size"])
    for count in map(math.prod, bases):
        if group["proj_quant"]:
            scales = math.ceil(count / group["proj_group_size"])
            total += math.ceil(count * group["proj_bits"] / 8) + 5 * scales
        else:
            total += count * (4 if group.get("int8_weights") else tensor.element_size)
    # The first singular vector of the last refresh, in fp32.
    return total + (4 * bases[0][0] if bases else 0)


def _implied(options: Options) -> Iterator[Trait | Need]:
    if options.get("int8_weights"):
        yield Trait.INT8_WEIGHTS
    if options.get("is_paged"):
        yield cuda(otherwise="Elsewhere is_paged pages nothing.")


def _int8_fault(options: Options) -> str | None:
    for name in ("weight_group_size", "stochastic_round"):
        if name in options and not options.get("int8_weights"):
            return f"{name} does nothing without int8_weights"
    return None


def _entry(
    name: str,
    summary: str,
    cls: str,
    options: dict[str, Option],
    state_bytes: Callable[[TensorShape], int],
    **more: Any,
) -> OptimizerTechnique:
    low_bit = "min_8bit_size" in options
    return OptimizerTechnique(
        name=name,
        variant_of="galore-adamw" if "8bit" in cls else None,
        summary=summary,
        target="optlab.worker.treatments.galore:GaLoreTreatment",
        factory=f"optlab.optim.galore:{cls}",
        grouping="optlab.optim.galore:galore_param_groups",
        grouping_options=("target_modules", "weight_group_size"),
        shared_options=("int8_weights", "is_paged"),
        options=_PROJECTION | options,
        traits=(Trait.NEEDS_MATRICES, *([Trait.LOW_BIT_STATE, Trait.BITSANDBYTES] * low_bit)),
        needs=EIGHT_BIT_UPDATE * low_bit,
        when=_implied,
        state_bytes=state_bytes,
        **more,
    )


ENTRIES = (
    _entry(
        "galore-adamw",
        "AdamW with low-rank moments for attention and MLP matrices",
        "GaLoreAdamW",
        _ADAMW,
        _adamw_bytes,
    ),
    _entry(
        "galore-adafactor",
        "Adafactor on low-rank gradients",
        "GaLoreAdafactor",
        _ADAFACTOR,
        _adafactor_bytes,
    ),
    _entry(
        "galore-adamw-8bit",
        "GaLore with its moments in 8 bits",
        "GaLoreAdamW8bit",
        _EIGHT_BIT,
        _eight_bit_bytes,
    ),
    _entry(
        "q-galore",
        "8-bit GaLore with packed bases, a lazy refresh and optional int8 weights",
        "QGaLoreAdamW8bit",
        _EIGHT_BIT | _Q_GALORE,
        _q_galore_bytes,
        validate=_int8_fault,
        aliases=("q-galore-adamw-8bit",),
    ),
)
