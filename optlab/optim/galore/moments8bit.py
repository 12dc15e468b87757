"""Adam moments in 8 bits, on bitsandbytes' kernels, which load at their first use."""

import functools
from typing import Any

import torch
from torch import Tensor

from optlab.optim.groups import ParamGroup

_BLOCK = 256
# bitsandbytes' own threshold: smaller tensors are not worth a managed allocation.
_SMALLEST_PAGED = 100_000
_MOMENTS = ("exp_avg", "exp_avg_sq")


def _kernels() -> Any:
    import bitsandbytes.functional

    return bitsandbytes.functional


@functools.cache
def _code_books(device: torch.device) -> tuple[Tensor, Tensor]:
    signed, unsigned = (_kernels().create_dynamic_map(signed=flag) for flag in (True, False))
    return signed.to(device), unsigned.to(device)


def _can_page(device: torch.device) -> bool:
    return device.type == "cuda"


def create_moments(grad: Tensor, state: dict[str, Any], group: ParamGroup) -> None:
    """Zero moments for this gradient: uint8 with a scale per block, or fp32 if it is small."""
    quantized = grad.numel() >= group["min_8bit_size"]
    dtype = torch.uint8 if quantized else torch.float32
    for key in _MOMENTS:
        state[key] = torch.zeros(grad.shape, dtype=dtype, device=grad.device)
        if quantized:
            blocks = -(-grad.numel() // _BLOCK)
            state[f"{key}_absmax"] = torch.zeros(blocks, dtype=torch.float32, device=grad.device)
    page_moments(state, group)


def page_moments(state: dict[str, Any], group: ParamGroup) -> None:
    """Move large moments into CUDA managed memory, if the group asks for it."""
    if not group["is_paged"]:
        return
    for key in _MOMENTS:
        moment = state.get(key)
        if moment is not None and moment.numel() >= _SMALLEST_PAGED and _can_page(moment.device):
            paged = _kernels().get_paged(*moment.shape, dtype=moment.dtype, device=moment.device)
            state[key] = paged.copy_(moment)


def adam_step(
    target: Tensor, grad: Tensor, state: dict[str, Any], group: ParamGroup, lr: float, decay: float
) -> None:
    """One AdamW step on `target`, which is contiguous and has the gradient's shape and dtype."""
    kernels = _kernels()
    first, second = (state[key] for key in _MOMENTS)
    paged = getattr(first, "is_paged", False)
    if paged:
        kernels.prefetch_tensor(first)
        kernels.prefetch_tensor(second)
    shared = {
        "g": grad.contiguous(),
        "p": target,
        "state1": first,
        "state2": second,
        "beta1": group["betas"][0],
        "beta2": group["betas"][1],
        "beta3": 0.0,
        "alpha": 0.0,
        "eps": group["eps"],
        "step": state["step"],
        "lr": lr,
        "weight_decay": decay,
    }
    # The kernels run on CUDA's default stream, whichever stream torch is using.
    side_stream = target.is_cuda and (
        torch.cuda.current_stream(target.device) != torch.cuda.default_stream(target.device)
    )
    if side_stream:
        torch.cuda.synchronize(target.device)
    if first.dtype == torch.uint8:
        signed, unsigned = _code_books(target.device)
        scales = {"absmax1": state["exp_avg_absmax"], "absmax2": state["exp_avg_sq_absmax"]}
        kernels.optimizer_update_8bit_blockwise(
            "adam", qmap1=signed, qmap2=unsigned, **scales, **shared
        )
    else:
        kernels.optimizer_update_32bit("adam", **shared)
    # torch takes managed memory for host memory, and would read it without waiting.
    if side_stream or (paged and target.is_cuda):
        torch.cuda.synchronize(target.device)
