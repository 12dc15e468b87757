"""LLaMA (Touvron et al., 2023): RMSNorm, rotary positions, SwiGLU and no biases."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optlab.data import corpus
from optlab.workloads.text import next_token_workload
from optlab.workloads.transformer import attend, initialize, split_heads
from optlab.workloads.workload import Workload

_EPS = 1e-6


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class RotaryAttention(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int, kernel: str) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.kernel = heads, kv_heads, kernel
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width // heads * kv_heads, bias=False)
        self.value = nn.Linear(width, width // heads * kv_heads, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query = _rotate(split_heads(self.query(x), self.heads), cos, sin)
        key = _rotate(split_heads(self.key(x), self.kv_heads), cos, sin)
        value = split_heads(self.value(x), self.kv_heads)
        if (group := self.heads // self.kv_heads) > 1:
            # With enable_gqa, CUDA would use the math kernel in fp32, which stores all the scores.
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        return self.out(attend(query, key, value, kernel=self.kernel, causal=True, dropout=0.0))


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class LlamaBlock(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int, hidden: int, kernel: str) -> None:
        super().__init__()
        self.norm1 = nn.RMSNorm(width, _EPS)
        self.attn = RotaryAttention(width, heads, kv_heads, kernel)
        self.norm2 = nn.RMSNorm(width, _EPS)
        self.mlp = SwiGLU(width, hidden)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x), cos, sin)
        return x + self.mlp(self.norm2(x))


class Llama(nn.Module):
    def __init__(
        self,
        *,
        vocab: int,
        depth: int,
        heads: int,
        width: int,
        hidden: int | None = None,
        kv_heads: int | None = None,
        rotary_base: float = 10_000.0,
        tie: bool = False,
        attention: str = "auto",
    ) -> None:
        super().__init__()
        hidden = hidden or -(-width // 6) * 16  # 8/3 of the width, rounded up to a multiple of 16.
        self.head_size, self.rotary_base = width // heads, rotary_base
        self.embedding = nn.Embedding(vocab, width)
        self.blocks = nn.ModuleList(
            LlamaBlock(width, heads, kv_heads or heads, hidden, attention) for _ in range(depth)
        )
        self.norm = nn.RMSNorm(width, _EPS)
        self.head = nn.Linear(width, vocab, bias=False)
        if tie:
            self.head.weight = self.embedding.weight
        initialize(self)

    def forward(self, tokens: Tensor) -> Tensor:
        # A buffer would be cast with the weights, and half precision cannot tell large positions
        # apart.
        positions = torch.arange(tokens.shape[1], device=tokens.device, dtype=torch.float32)
        planes = torch.arange(0, self.head_size, 2, device=tokens.device, dtype=torch.float32)
        angles = positions[:, None] * self.rotary_base ** (-planes / self.head_size)
        x, cos, sin = self.embedding(tokens), angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(self.norm(x))


def build(*, size: str, context: int, vocab: int | None = None, **options: Any) -> Workload:
    """The catalog has already turned `size` into the other options."""
    data, shape = corpus.split_options(options)
    text = corpus.load(**data)
    model = Llama(vocab=text.padded_vocab(vocab), **shape)
    return next_token_workload(model, text, context, list(model.blocks))
