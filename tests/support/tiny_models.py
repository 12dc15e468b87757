"""Small models for the tests of optlab.nn."""

import torch
import torch.nn.functional as F
from torch import nn

import optlab


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(F.gelu(self.up(self.norm(x)))))


class TiedLM(nn.Module):
    def __init__(self, width=32, depth=2, dropout=0.0, vocabulary=128):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x=x)
        return self.head(x)


def tied_lm(**options):
    torch.manual_seed(0)
    return TiedLM(**options)


def workload(**options):
    """The tied model as a suite's workload, on 32 sequences of tokens."""
    data = list(tokens(32, 15))
    return optlab.Workload(model=TiedLM(**options), loss=lm_loss, train=data, val=data[:4])


def tokens(batch=3, length=7):
    return torch.randint(128, (batch, length), generator=torch.Generator().manual_seed(1))


def lm_loss(model, batch=None):
    batch = (tokens() if batch is None else batch).to(next(model.parameters()).device)
    output = model(batch)
    logits = getattr(output, "logits", output)
    return F.cross_entropy(logits.flatten(0, 1).float(), batch.roll(-1, 1).flatten())


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def fit(model, steps=10, lr=1e-2):
    """The losses of a few updates."""
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=lr)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad(set_to_none=False)
        losses.append(lm_loss(model))
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


def hf_gpt2(**options):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 16}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **options)
    return transformers.GPT2LMHeadModel(config)


def hf_t5():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2}
    config = transformers.T5Config(num_heads=2, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def relative_error(actual, expected):
    return ((actual - expected).float().norm() / expected.float().norm()).item()
