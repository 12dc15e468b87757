"""Attention through the kernel that was asked for, or not at all."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from optlab.errors import InvalidError

_KERNELS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
_REFUSALS = ("No available kernel", "No viable backend")


def attend(
    query: Tensor, key: Tensor, value: Tensor, *, kernel: str, causal: bool, dropout: float
) -> Tensor:
    """Takes `(batch, heads, tokens, features)`, and returns `(batch, tokens, width)`."""
    sdpa = F.scaled_dot_product_attention
    mixed = with_kernel(kernel, sdpa, query, key, value, dropout_p=dropout, is_causal=causal)
    return mixed.transpose(1, 2).flatten(2)


def with_kernel(kernel: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that attends.

    Choosing here, and not around the whole model, makes recomputed blocks choose the same.
    """
    if kernel == "auto":
        return function(*args, **kwargs)
    with sdpa_kernel(_KERNELS[kernel]):
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if not any(refusal in str(error) for refusal in _REFUSALS):
                raise
            raise InvalidError(
                f"attention: {kernel} has no kernel for this dtype, head size, mask or dropout on "
                "this device; on CUDA, flash and cudnn need bf16 or fp16. Change it, or use auto."
            ) from None


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)
