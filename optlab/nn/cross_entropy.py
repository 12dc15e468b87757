"""The output layer and its cross-entropy in one, computed for a few tokens at a time."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_FEWEST_CHUNKS = 8
_MOST_LOGITS = 2**27
"""In one chunk: 512 MiB in fp32."""
_FP16_GAIN = 256.0
"""Lifts small probabilities into fp16's normal range. The loss scale comes too late for that."""


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    *,
    reduction: str = "mean",
    scale: float = 1.0,
    softcap: float | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(hidden, weight, bias), targets)`, without holding all the logits.

    `hidden` is `(..., width)`, `weight` is `(vocabulary, width)` and `targets` is `(...)`. The
    logits are multiplied by `scale`, and then become `softcap * tanh(logits / softcap)` if that is
    set. `chunk_size` is in tokens: by default an eighth of them, and at most 2**27 logits.

    Each chunk's gradients are computed along with its loss, so nothing is computed twice, and an
    fp32 gradient of `weight` is held until the backward pass. There is no second derivative. The
    products follow autocast, and the softmax and the result are in fp32 or wider.

    >>> hidden, weight = torch.randn(2, 16, 8), torch.zeros(100, 8, requires_grad=True)
    >>> round(chunked_cross_entropy(hidden, weight, torch.randint(100, (2, 16))).exp().item())
    100
    """
    if weight.ndim != 2 or hidden.shape != (*targets.shape, weight.shape[1]):
        raise ValueError(
            "hidden must be (..., width), weight (vocabulary, width) and targets (...), not "
            f"{tuple(hidden.shape)}, {tuple(weight.shape)} and {tuple(targets.shape)}"
        )
    if targets.is_floating_point():
        raise ValueError(f"targets must be class indices, not {targets.dtype}")
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
    if any(value is not None and value <= 0 for value in (chunk_size, softcap)):
        raise ValueError("chunk_size and softcap must be positive, or None")
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if dtype != torch.float64:
        dtype = autocast_dtype(hidden) or dtype
    needs = [
        torch.is_grad_enabled() and each is not None and each.requires_grad
        for each in (hidden, weight, bias)
    ]
    targets = targets.reshape(-1).long()
    settings = (ignore_index, float(scale), float(softcap or 0), chunk_size or 0, dtype, needs)
    total = _Summed.apply(hidden.reshape(-1, weight.shape[1]), weight, bias, targets, settings)
    if reduction == "sum":
        return total
    count = (targets != ignore_index).sum()
    # With no target at all, torch's loss is NaN and its gradients are zero.
    return torch.where(count > 0, total / count.clamp(min=1), torch.nan)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autocast would compute in on the tensor's device, if it is on."""
    device = tensor.device.type
    enabled = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def autocast_to(dtype: torch.dtype | None, tensor: Tensor) -> AbstractContextManager[Any]:
    if dtype == autocast_dtype(tensor):
        return nullcontext()
    return torch.autocast(tensor.device.type, dtype, enabled=dtype is not None)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, rest: Any
    ) -> Tensor:
        # A compiler that saw the chunks would be free to keep them all.
        compute = _as_one_operator if torch.compiler.is_compiling() else _loss_and_gradients
        total, *gradients = compute(hidden, weight, bias, targets, *rest)
        ctx.save_for_backward(*gradients)
        ctx.dtypes = (hidden.dtype, weight.dtype, None if bias is None else bias.dtype)
        ctx.needs = rest[-1]
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        parts = zip(ctx.saved_tensors, ctx.dtypes, ctx.needs, strict=True)
        scaled = [(x * upstream).to(dtype) if needed else None for x, dtype, needed in parts]
        return (*scaled, None, None)


def _zeros(
    hidden: Tensor, weight: Tensor, dtype: torch.dtype, needs: list[bool]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For the loss and the three gradients. One that is not needed is empty."""
    wide = torch.promote_types(dtype, torch.float32)
    return (
        hidden.new_zeros((), dtype=wide),
        hidden.new_zeros(hidden.shape if needs[0] else 0, dtype=wide),
        hidden.new_zeros(weight.shape if needs[1] else 0, dtype=wide),
        hidden.new_zeros(weight.shape[0] if needs[2] else 0, dtype=wide),
    )


def _loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    ignore_index: int,
    scale: float,
    softcap: float,
    chunk_size: int,
    dtype: torch.dtype,
    needs: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total, hidden_grad, weight_grad, bias_grad = _zeros(hidden, weight, dtype, needs)
    wide, tokens = total.dtype, len(hidden)
    size = chunk_size or max(1, min(-(-tokens // _FEWEST_CHUNKS), _MOST_LOGITS // len(weight)))
    gain = _FP16_GAIN if dtype == torch.float16 else 1.0
    weight = weight.detach().to(dtype)
    bias = None if bias is None else bias.detach().to(dtype)
    counted = (targets != ignore_index)[:, None]
    classes = targets[:, None] * counted
    picked, minus_ones = total.new_empty(classes.shape), total.new_full(classes.shape, -1)
    by_token = (hidden.detach(), classes, counted, picked, minus_ones)
    chunks = zip(*(each.split(size) for each in by_token), strict=True)
    with autocast_to(None, hidden):
        for number, (inputs, words, mask, log_probabilities, minus_one) in enumerate(chunks):
            inputs = inputs.to(dtype)
            logits = torch.nn.functional.linear(inputs, weight, bias).to(wide)
            if softcap:
                logits.mul_(scale / softcap).tanh_().mul_(softcap)
            elif scale != 1:
                logits.mul_(scale)
            errors = logits.log_softmax(1)
            log_probabilities.copy_(errors.gather(1, words))
            if any(needs):
                errors.exp_().scatter_add_(1, words, minus_one)
            if any(needs) and softcap:
                errors.mul_(logits.square_().div_(-(softcap**2)).add_(1))
            del logits
            # Ignored tokens are masked in the small operands, which spares a pass over the logits.
            if needs[2]:
                bias_grad.addmv_(errors.T, mask[:, 0].to(wide), alpha=scale)
            if needs[0] or needs[1]:
                errors = (errors.mul_(gain) if gain != 1 else errors).to(dtype)
            if needs[0]:
                hidden_grad[number * size : (number + 1) * size] = errors @ weight
            if needs[1]:
                _add_product(weight_grad, errors.T, inputs * mask, scale / gain)
            del errors
    if needs[0]:
        hidden_grad *= counted.to(wide) * (scale / gain)
    return total - picked.where(counted, 0).sum(), hidden_grad, weight_grad, bias_grad


def _add_product(total: Tensor, errors: Tensor, inputs: Tensor, factor: float) -> None:
    if errors.dtype == total.dtype:
        torch.addmm(total, errors, inputs, alpha=factor, out=total)
    elif errors.dtype == torch.bfloat16:
        total.add_(errors @ inputs, alpha=factor)
    else:
        # No smaller loss scale could cure an overflow here, so bound each sum by 2**15.
        sums = inputs.abs().sum(0, dtype=total.dtype).clamp(min=2**-24)
        units = (sums * (_FP16_GAIN / 2**15)).log2().ceil().exp2()
        total.addcmul_(errors @ (inputs / units).to(errors.dtype), units, value=factor)


_as_one_operator = torch.library.custom_op(
    "optlab::chunked_cross_entropy", _loss_and_gradients, mutates_args=()
)
_as_one_operator.register_fake(lambda hidden, weight, *rest: _zeros(hidden, weight, *rest[-2:]))
