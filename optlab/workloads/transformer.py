"""The pre-norm transformer block of GPT-2 and ViT, and its parts."""

from torch import Tensor, nn
from torch.nn import functional as F

from optlab.workloads.attention import attend, split_heads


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


class Block(nn.Module):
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
