"""Our fused optimizers."""

import math
import os
from collections.abc import Callable
from typing import Any

from optlab.catalog.host import Host, Need
from optlab.catalog.optimizers.options import (
    SGD,
    adam,
    betas,
    lr,
    momentum,
    nesterov_fault,
    weight_decay,
)
from optlab.catalog.optimizers.tuning_free import (
    DADAPT_ADAMW_OPTIONS,
    ESTIMATE_OPTIONS,
    LEARNING_RATE_FREE,
    PRODIGY_OPTIONS,
    SCHEDULE_FREE_ADAMW_OPTIONS,
)
from optlab.catalog.option import Option, Options
from optlab.catalog.recipe import seeded_optimizer
from optlab.catalog.technique import OptimizerTechnique, TensorShape
from optlab.catalog.traits import Trait

_BLOCK = 128

_SHARED = {
    "rounding": Option(
        "str",
        "stochastic",
        "how 16-bit weights take an update",
        choices=("stochastic", "correction", "nearest"),
    ),
    "seed": Option("int", help="of the rounding noise; in a suite, the trial's seed unless set"),
    "backend": Option(
        "str",
        "auto",
        "which kernels run",
        choices=("auto", "triton", "cpu", "cpu-avx512", "cpu-avx2", "cpu-portable", "torch"),
    ),
}
_BITS = {"state_bits": Option("int", 8, "bits for each value of a moment", choices=(8, 4))}
_MUON = {
    "nesterov": Option("bool", True),
    "normalize_rows": Option("bool", True, "updates of one size for all outputs, as in NorMuon"),
    "coefficients": Option(
        "str", "polar-express", "of the Newton-Schulz rounds", choices=("polar-express", "classic")
    ),
    "cautious_decay": Option("bool", False, "decay only hidden weights that the update shrinks"),
    "ns_dtype": Option(
        "str", "auto", "of the Newton-Schulz rounds", choices=("auto", "bfloat16", "float32")
    ),
    "workspace_bytes": Option("int", 128 << 20, "the most memory for temporaries", minimum=1),
    "state_bits": Option("int", 8, "Muon trains worse with 4", choices=(8,)),
}


def _coded_bytes(tensor: TensorShape) -> int:
    """One moment: a code for each value, and four bytes for each block."""
    codes = math.ceil(tensor.numel * tensor.group["state_bits"] / 8)
    return codes + 4 * math.ceil(tensor.numel / _BLOCK)


def _muon_bytes(tensor: TensorShape) -> int:
    group, shape = tensor.group, tensor.shape
    if not group.get("use_muon"):
        return 2 * _coded_bytes(tensor)
    stacked = int(bool(group.get("stacked")))
    outputs = math.prod(shape[stacked + 1 :]) if group.get("transposed") else shape[stacked]
    return _coded_bytes(tensor) + 4 * group["normalize_rows"] * math.prod(shape[:stacked]) * outputs


def _prodigy_bytes(tensor: TensorShape) -> int:
    sliced = math.ceil(tensor.numel / tensor.group.get("slice_p", 1))
    return 4 * ((2 if tensor.group["betas"][0] else 1) * tensor.numel + 2 * sliced)


def _backend_need(options: Options) -> tuple[Need, ...]:
    backend = options.get("backend", "auto")

    def unmet_reason(host: Host) -> str | None:
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        device = "cuda" if backend == "triton" and not interpreted else "cpu"
        if host.device == device:
            return None
        return f"backend {backend} needs {device}, and this run is on {host.device}. Use auto."

    return () if backend in ("auto", "torch") else (Need(unmet_reason),)


def _entry(
    cls: str, options: dict[str, Option], moments: Callable[[TensorShape], int], **more: Any
) -> OptimizerTechnique:
    def state_bytes(tensor: TensorShape) -> int:
        corrected = tensor.element_size == 2 and tensor.group["rounding"] == "correction"
        return moments(tensor) + corrected * tensor.numel

    more.setdefault("when", _backend_need)
    more.setdefault("target", "optlab.worker.treatments.fused:FusedTreatment")
    more["shared_options"] = ("backend", *more.get("shared_options", ()))
    return OptimizerTechnique(
        factory=f"optlab.optim.fused:{cls}",
        options=options | _SHARED,
        recipe=seeded_optimizer,
        state_bytes=state_bytes,
        **more,
    )


ENTRIES = (
    _entry(
        "CompactAdamW",
        adam() | _BITS,
        lambda tensor: 2 * _coded_bytes(tensor),
        name="compact-adamw",
        variant_of="adamw",
        summary="our AdamW with 8-bit or 4-bit state, in one pass",
        traits=(Trait.LOW_BIT_STATE,),
    ),
    _entry(
        "CompactLion",
        lr(2e-4) | betas(0.9, 0.99) | weight_decay(0.1) | _BITS,
        _coded_bytes,
        name="compact-lion",
        variant_of="lion",
        summary="our Lion with 8-bit or 4-bit state, in one pass",
        traits=(Trait.LOW_BIT_STATE,),
    ),
    _entry(
        "CompactSGD",
        SGD | _BITS,
        lambda tensor: _coded_bytes(tensor) if tensor.group["momentum"] else 0,
        name="compact-sgd",
        variant_of="sgd",
        summary="our SGD with 8-bit or 4-bit momentum, in one pass",
        when=lambda options: (
            *_backend_need(options),
            *([Trait.LOW_BIT_STATE] if options.get("momentum") else []),
        ),
        validate=nesterov_fault,
    ),
    _entry(
        "CompactMuon",
        adam(2e-3, 0.1) | momentum(0.95) | _MUON,
        _muon_bytes,
        name="compact-muon",
        summary="our Muon with 8-bit momentum on hidden matrices, and compact-adamw on the rest",
        target="optlab.worker.treatments.fused:CompactMuonTreatment",
        grouping="optlab.optim.matrices:compact_muon_groups",
        traits=(Trait.LOW_BIT_STATE, Trait.NEEDS_MATRICES, Trait.GATHERS_MATRICES),
        validate=nesterov_fault,
    ),
    _entry(
        "FusedProdigy",
        PRODIGY_OPTIONS,
        _prodigy_bytes,
        name="prodigy-fused",
        variant_of="prodigy",
        shared_options=ESTIMATE_OPTIONS,
        summary="our Prodigy, in two passes; lr multiplies the step size that it finds",
        traits=(*LEARNING_RATE_FREE, Trait.SUMS_OVER_RANKS),
    ),
    _entry(
        "FusedDAdaptAdam",
        DADAPT_ADAMW_OPTIONS,
        lambda tensor: 12 * tensor.numel,
        name="dadapt-adamw-fused",
        variant_of="dadapt-adamw",
        shared_options=ESTIMATE_OPTIONS,
        lr_scale_key="layer_scale",
        summary="our D-Adaptation Adam with decoupled decay, in one pass",
        fixed={"decouple": True},
        traits=(*LEARNING_RATE_FREE, Trait.SUMS_OVER_RANKS),
    ),
    _entry(
        "FusedScheduleFreeAdamW",
        {key: option for key, option in SCHEDULE_FREE_ADAMW_OPTIONS.items() if key != "foreach"},
        lambda tensor: 8 * tensor.numel,
        name="schedulefree-adamw-fused",
        variant_of="schedulefree-adamw",
        summary="our schedule-free AdamW, in one pass",
        traits=(Trait.SCHEDULE_FREE,),
    ),
)
