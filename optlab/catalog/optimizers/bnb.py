"""The 8-bit optimizers of bitsandbytes."""

import math
from typing import Any

from optlab.catalog.host import Host, Need, cuda, package
from optlab.catalog.optimizers.options import adam, betas, eps, lr, weight_decay
from optlab.catalog.option import Option
from optlab.catalog.technique import OptimizerTechnique, TensorShape
from optlab.catalog.traits import Trait

_BLOCK = 256


def _lacks_8bit_update(host: Host) -> str | None:
    if host.device in ("cpu", "cuda", "xpu"):
        return None
    return (
        "needs bitsandbytes' 8-bit update, which exists for cpu, cuda and xpu, and this run is on "
        f"{host.device}. Use compact-adamw, or --device cpu."
    )


EIGHT_BIT_UPDATE = (package("bitsandbytes"), Need(_lacks_8bit_update))


def moment_bytes(numel: int, min_8bit_size: int = 4096) -> int:
    """One moment: a code per value and an fp32 scale per block, or fp32 for a small tensor."""
    return 4 * numel if numel < min_8bit_size else numel + 4 * math.ceil(numel / _BLOCK)


def _entry(
    name: str,
    summary: str,
    cls: str,
    moments: int,
    options: dict[str, Option],
    needs: tuple[Need, ...] = (),
    **more: Any,
) -> OptimizerTechnique:
    def state_bytes(tensor: TensorShape) -> int:
        return moments * moment_bytes(tensor.numel, tensor.group["min_8bit_size"])

    return OptimizerTechnique(
        name=name,
        variant_of=name.removeprefix("paged-").removesuffix("-8bit"),
        summary=f"bitsandbytes' {summary}",
        factory=f"bitsandbytes.optim:{cls}",
        options=options | {"min_8bit_size": Option("int", 4096, "smaller tensors keep fp32 state")},
        shared_options=("min_8bit_size", "momentum"),  # the library reads neither from a group
        traits=(Trait.LOW_BIT_STATE, Trait.BITSANDBYTES),
        needs=(*needs, *EIGHT_BIT_UPDATE),
        state_bytes=state_bytes,
        **more,
    )


ENTRIES = (
    _entry(
        "adam-8bit", "Adam; unlike torch's, its decay is decoupled", "Adam8bit", 2, adam(decay=0)
    ),
    _entry("adamw-8bit", "AdamW", "AdamW8bit", 2, adam(), aliases=("adamw-bnb-8bit",)),
    _entry(
        "paged-adamw-8bit",
        "AdamW, with state that pages out to the host",
        "PagedAdamW8bit",
        2,
        adam(),
        needs=(cuda(otherwise="Elsewhere nothing pages, and adamw-8bit would run in its place."),),
        target="optlab.worker.treatments.optimizer:PagedTreatment",
    ),
    # The library accepts nesterov and dampening and ignores both, so they are not offered.
    _entry(
        "sgd-8bit",
        "SGD with momentum",
        "SGD8bit",
        1,
        lr(0.05) | {"momentum": Option("float", 0.9, above=0, below=1)} | weight_decay(0.0),
    ),
    _entry("adagrad-8bit", "Adagrad", "Adagrad8bit", 1, lr(0.01) | eps(1e-10) | weight_decay(0.0)),
    _entry("lion-8bit", "Lion", "Lion8bit", 1, lr(2e-4) | betas(0.9, 0.99) | weight_decay(0.1)),
)
