"""The optimizers whose states are kept as fixtures, and the steps that they take.

The kept files depend on all of this. Add cases, and change none.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from optlab import optim

SAVED_AFTER, ENDS_AFTER = 5, 8
_OVERFLOWS_AT = 2


@dataclass(frozen=True)
class Case:
    make: Callable[[nn.Module], torch.optim.Optimizer]
    dtype: torch.dtype = torch.float32
    tolerance: float = 0.05
    """As a share of the distance moved. Where values are rounded, another CPU may flip a few."""


def _plain(kind, **options):
    return lambda model: kind(model.parameters(), **options)


def _projected(kind, projection=None, **options):
    # No basis is refreshed after the save: the signs of singular vectors depend on the library.
    def make(model):
        groups = optim.galore_param_groups(model, 4, ["0"], update_proj_gap=4, **projection or {})
        return kind(groups, lr=0.01, **options)

    return make


def _wrapped(kind, inner=torch.optim.AdamW, scaled=False, **options):
    def make(model):
        scaler = {"scaler": optim.DynamicLossScaler(64.0, scale_window=4)} if scaled else {}
        return kind(model.parameters(), partial(inner, lr=1e-3), **scaler, **options)

    return make


BF16, FP16 = torch.bfloat16, torch.float16
_unrounded = partial(Case, tolerance=1e-3)
_COMPACT = {
    "adamw": partial(optim.CompactAdamW, lr=1e-3),
    "lion": partial(optim.CompactLion, lr=1e-3),
    "sgd": partial(optim.CompactSGD, lr=1e-3, momentum=0.9),
}
CASES = {
    **{
        f"compact-{name}-{bits}bit": Case(_plain(kind, state_bits=bits))
        for name, kind in _COMPACT.items()
        for bits in (8, 4)
    },
    "compact-adamw-stochastic": Case(_plain(_COMPACT["adamw"], seed=3), BF16),
    "compact-adamw-correction": Case(_plain(_COMPACT["adamw"], rounding="correction"), BF16),
    "compact-sgd-correction-fp16": Case(_plain(_COMPACT["sgd"], rounding="correction"), FP16),
    "fused-prodigy": _unrounded(_plain(optim.FusedProdigy, d0=1e-3)),
    "fused-prodigy-sliced": _unrounded(_plain(optim.FusedProdigy, d0=1e-3, slice_p=3)),
    "fused-dadapt-adam": _unrounded(_plain(optim.FusedDAdaptAdam, d0=1e-3)),
    "fused-schedule-free": _unrounded(_plain(optim.FusedScheduleFreeAdamW)),
    "muon": Case(partial(optim.create, "muon", lr=0.01), tolerance=0.1),  # bf16 matmuls
    "galore-adamw": _unrounded(_projected(optim.GaLoreAdamW)),
    "galore-adamw-full": _unrounded(_projected(optim.GaLoreAdamW, {"proj_type": "full"})),
    "galore-adafactor": _unrounded(_projected(optim.GaLoreAdafactor, beta1=0.9)),
    "galore-adamw-8bit": Case(_projected(optim.GaLoreAdamW8bit, min_8bit_size=32)),
    "q-galore": Case(_projected(optim.QGaLoreAdamW8bit, {"int8_weights": True}, min_8bit_size=32)),
    "master-weights": Case(_wrapped(optim.MasterWeights), BF16),
    "master-weights-flat": Case(_wrapped(optim.MasterWeights, scaled=True, flatten=True), FP16),
    "memory-efficient-fp16": Case(_wrapped(optim.MemoryEfficientFP16, scaled=True), FP16),
    "in-backward": _unrounded(_wrapped(optim.InBackward)),
    "in-backward-compact": Case(_wrapped(optim.InBackward, optim.CompactAdamW)),
}
#: Optimizers that came after the first release. Their files are in fixtures/format-2.
LATER_CASES = {
    "compact-muon": Case(
        lambda model: optim.CompactMuon(
            [{"params": model.parameters(), "split": (8, 4)}], lr=0.01, ns_dtype="float32"
        )
    ),
}


def _pattern(shape, rate):
    count = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (rate * count.square()).sin().float().view(shape)


def build(case):
    """A matrix of one and a half blocks of codes, and a bias."""
    model = nn.Sequential(nn.Linear(16, 12))
    with torch.no_grad():
        for param in model.parameters():
            param.copy_(0.1 * _pattern(param.shape, 0.3))
    optimizer = case.make(model.to(case.dtype))
    if hasattr(optimizer, "train"):
        optimizer.train()
    return model, optimizer


def outputs(model, case):
    """Each is one weight plus one bias, however they are stored."""
    return model(torch.eye(16, dtype=case.dtype)).float()


def weights(model, case):
    with torch.no_grad():
        bias = model[0].bias.float()
        matrix = nn.functional.linear(torch.eye(16, dtype=case.dtype), model[0].weight)
        return torch.cat([matrix.float().flatten(), bias])


def train(model, optimizer, case, steps):
    """The target moves, so that a step depends on the gradients before it."""
    for step in steps:
        optimizer.zero_grad()
        target = 0.3 * _pattern((16, 12), 0.7) + 0.5 * _pattern((16, 12), 1.1 + step)
        loss = (outputs(model, case) - target).square().sum() / 2
        if step == _OVERFLOWS_AT and loss_scale(optimizer):
            loss = loss * 1e9
        getattr(optimizer, "backward", torch.Tensor.backward)(loss)
        optimizer.step()


def loss_scale(optimizer):
    return getattr(getattr(optimizer, "scaler", None), "loss_scale", None)
