"""GPT-2 (Radford et al., 2019), by default with nanoGPT's choices."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optlab.data import corpus
from optlab.workloads.text import next_token_workload
from optlab.workloads.transformer import TransformerBlock, initialize
from optlab.workloads.workload import Workload


class GPT(nn.Module):
    def __init__(
        self,
        *,
        vocab: int,
        context: int,
        depth: int,
        heads: int,
        width: int,
        dropout: float = 0.0,
        bias: bool = False,
        tie: bool = True,
        attention: str = "auto",
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.embedding = nn.Embedding(vocab, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            TransformerBlock(
                width, heads, bias=bias, dropout=dropout, causal=True, kernel=attention
            )
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width, bias=bias)
        self.head = nn.Linear(width, vocab, bias=False)
        if tie:
            self.head.weight = self.embedding.weight
        initialize(self, residual_std=0.02 / math.sqrt(2 * depth))

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        x = F.dropout(self.embedding(tokens) + self.positions(places), self.dropout, self.training)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def build(*, size: str, context: int, vocab: int | None = None, **options: Any) -> Workload:
    """The catalog has already turned `size` into the other options."""
    data, shape = corpus.split_options(options)
    text = corpus.load(**data)
    model = GPT(vocab=text.padded_vocab(vocab), context=context, **shape)
    return next_token_workload(model, text, context, list(model.blocks))
