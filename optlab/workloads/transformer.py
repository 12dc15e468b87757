"""Attention with a chosen SDPA kernel, and the pre-norm transformer block of GPT-2 and ViT."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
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
    """Call an attention function with one SDPA kernel selected.

    Selecting here, and not around the whole model, also covers recomputed blocks.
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


class SelfAttention(nn.Module):
    def __init__(
        self, width: int, heads: int, *, bias: bool, dropout: float, causal: bool, kernel: str
    ) -> None:
        super().__init__()
        self.heads, self.dropout, self.causal, self.kernel = heads, dropout, causal, kernel
        self.qkv = nn.Linear(width, 3 * width, bias=bias)
        self.out = nn.Linear(width, width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (split_heads(part, self.heads) for part in self.qkv(x).chunk(3, -1))
        dropout = self.dropout if self.training else 0.0
        mixed = attend(query, key, value, kernel=self.kernel, causal=self.causal, dropout=dropout)
        return F.dropout(self.out(mixed), self.dropout, self.training)


class FeedForward(nn.Module):
    def __init__(self, width: int, *, bias: bool, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.up = nn.Linear(width, 4 * width, bias=bias)
        self.down = nn.Linear(4 * width, width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(self.down(F.gelu(self.up(x))), self.dropout, self.training)


class TransformerBlock(nn.Module):
    def __init__(
        self, width: int, heads: int, *, bias: bool, dropout: float, causal: bool, kernel: str
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, bias=bias)
        self.attn = SelfAttention(
            width, heads, bias=bias, dropout=dropout, causal=causal, kernel=kernel
        )
        self.norm2 = nn.LayerNorm(width, bias=bias)
        self.mlp = FeedForward(width, bias=bias, dropout=dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


def initialize(model: nn.Module, *, residual_std: float = 0.02) -> None:
    """Normal weights of deviation 0.02, and zero biases. Layers that write to the residual stream
    take `residual_std`."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            writes_residual = name.endswith(("attn.out", "mlp.down"))
            nn.init.normal_(module.weight, std=residual_std if writes_residual else 0.02)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
