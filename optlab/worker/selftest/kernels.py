"""Our fused optimizers' kernels against their plain torch reference, which runs on the CPU."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from optlab import catalog
from optlab.catalog.traits import Trait
from optlab.optim import create
from optlab.optim.fused.backends import NATIVE, choose_backend
from optlab.schema.selftest import CheckOutcome, judged
from optlab.worker.meters.distance import relative_error
from optlab.worker.meters.storage import dtype_name

# Lengths that end inside a vector, a block and a tile; a wide and a nearly square matrix.
_SHAPES = ((5,), (131,), (4099,), (77, 301), (96, 80))
_STEPS = 4
_COMMON = {"weight_decay": 0.1, "d0": 1e-2, "ns_dtype": "float32"}
_CASES: tuple[tuple[torch.dtype, dict[str, Any]], ...] = (
    (torch.float32, {}),
    (torch.bfloat16, {"rounding": "stochastic", "ns_dtype": "auto"}),
    (torch.float16, {"rounding": "correction", "state_bits": 4}),
)
# A GPU's square roots and quotients may be an ulp off, which now and then flips a rounding. So
# a few values may differ at all, and no tensor's update by much.
_SAME, _MOST_DIFFERING, _MOST_ERROR = 1e-3, 0.02, 0.02
_MOST_BF16_ERROR = 0.1
"""Of an update that was orthogonalised in bf16, against one in fp32."""


def native_backend(device: torch.device) -> str | CheckOutcome:
    """The back end that runs our kernels on this device, or why none does."""
    if device.type not in NATIVE:
        detail = f"there are no kernels for {device.type}, which runs the reference itself"
        return CheckOutcome(status="skipped", detail=detail)
    try:
        return choose_backend(NATIVE[device.type], device).name
    except ValueError as error:
        return CheckOutcome(status="skipped", detail=str(error))


def check_kernels(device: torch.device, name: str) -> CheckOutcome:
    if isinstance(backend := native_backend(device), CheckOutcome):
        return backend
    entry = catalog.find("optimizer", name)
    faults, worst = [], 0.0
    for dtype, case in _CASES:
        options = {
            key: value
            for key, value in (_COMMON | case).items()
            if key in entry.options and value in (entry.options[key].choices or [value])
        }
        options |= {} if "d0" in options else {"lr": 1e-2}
        exact = {"ns_dtype": "float32"} if "ns_dtype" in options else {}
        found, used = _updates(name, dtype, device, options | {"backend": backend})
        due, _ = _updates(name, dtype, torch.device("cpu"), options | exact | {"backend": "torch"})
        pairs = list(zip(found, due, strict=True))
        worst = max(worst, *(relative_error(*pair) for pair in pairs))
        fault = next(_faults(pairs, Trait.NEEDS_MATRICES in entry.traits, options), None)
        if used != {backend}:
            fault = f"the back ends that ran are {sorted(used)}"
        if fault:
            faults.append(f"{backend} on {dtype_name(dtype)} weights: {fault}")
    seen = f"{backend}: updates within {worst:.1e} of the reference in fp32, bf16 and fp16"
    return judged(faults, seen)


def _faults(
    pairs: list[tuple[Tensor, Tensor]], mixes_matrices: bool, options: dict[str, Any]
) -> Iterator[str]:
    differing = total = 0
    for found, due in pairs:
        # In an orthogonalised matrix, one flipped rounding reaches every value.
        mixed = mixes_matrices and due.ndim > 1
        most = _MOST_BF16_ERROR if mixed and options.get("ns_dtype") == "auto" else _MOST_ERROR
        if not due.any():
            yield f"the reference did not move the tensor of shape {tuple(due.shape)}"
        if (error := relative_error(found, due)) > most:
            yield f"the update of shape {tuple(due.shape)} is {error:.1%} from the reference"
        if not mixed:
            differing += int(((found - due).abs() > _SAME * due.abs().mean()).sum())
            total += due.numel()
    if differing > _MOST_DIFFERING * total:
        yield f"{differing:,} of {total:,} values differ from the reference"


def _updates(
    name: str, dtype: torch.dtype, device: torch.device, options: dict[str, Any]
) -> tuple[list[Tensor], set[str]]:
    """How far a few steps move each weight, and the back ends that took them."""
    generator = torch.Generator().manual_seed(0)
    start = [(0.05 * torch.randn(shape, generator=generator)).to(dtype) for shape in _SHAPES]
    params = [nn.Parameter(each.to(device, copy=True)) for each in start]
    optimizer: Any = create(name, [{"params": params}], **options)
    for step in range(_STEPS):
        for param in params:
            # A lasting direction, so that estimates of the step size grow; sizes of two decades.
            sizes = torch.logspace(-2, 0, param.shape[-1])
            param.grad = ((torch.randn(param.shape, generator=generator) + 1) * sizes).to(param)
        optimizer.step(max_grad_norm=10.0 if step == 1 else None)
    ends = (param.detach().cpu().double() for param in params)
    return [end - first for end, first in zip(ends, start, strict=True)], optimizer.backends_used
