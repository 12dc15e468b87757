"""Attention through the kernel that was asked for, or not at all."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from optlab.errors import InvalidError

KERNELS = {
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

    def run() -> Tensor:
        mixed = F.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=causal
        )
        return mixed.transpose(1, 2).flatten(2)

    if kernel == "auto":
        return run()
    # The choice is made here and not around the model, so that recomputed blocks make it too.
    with sdpa_kernel(KERNELS[kernel]):
        if torch.compiler.is_compiling():
            return run()
        try:
            return run()
        except RuntimeError as error:
            raise_if_refused(error, kernel)
            raise


def raise_if_refused(error: RuntimeError, kernel: str) -> None:
    if any(refusal in str(error) for refusal in _REFUSALS):
        raise InvalidError(
            f"attention: {kernel} has no kernel for this dtype, head size, mask or dropout on this "
            "device; on CUDA, flash and cudnn need bf16 or fp16. Change those, or use auto."
        ) from None


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)
