"""Run by tests/test_install.py, in an environment that has only torch. It prints what happened."""

import importlib.util
import json
from functools import partial

import torch
from torch import nn

import optlab
from optlab import catalog
from optlab.optim import CompactAdamW, CompactMuon, GaLoreAdamW, create, galore_param_groups


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(64, 64), nn.Linear(64, 64)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in "ab"))

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def loss_fn(model, tokens):
    return nn.functional.cross_entropy(model(tokens).float(), tokens.flip(0))


def outcome(make=torch.optim.SGD, change=lambda model: None):
    """True if the loss falls, or else the message of the ImportError."""
    torch.manual_seed(0)
    model, losses = Model(), []
    try:
        changed = change(model)
        loss = changed if getattr(changed, "__name__", "") == "chunked" else loss_fn
        optimizer = make(model.parameters() if make is torch.optim.SGD else model)
        for _ in range(20):
            losses.append(loss(model, torch.arange(64)))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    except ImportError as error:
        return str(error)
    optimizer.load_state_dict(optimizer.state_dict())
    return bool(min(losses) < losses[0])


CLASSES = {
    "CompactAdamW": lambda model: CompactAdamW(model.parameters(), backend="cpu"),
    "CompactMuon": lambda model: CompactMuon(model, backend="cpu"),
    "GaLoreAdamW": lambda model: GaLoreAdamW(galore_param_groups(model, rank=8)),
    "MasterWeights": lambda model: optlab.optim.MasterWeights(
        model.bfloat16().parameters(), torch.optim.AdamW
    ),
    "InBackward": lambda model: optlab.optim.InBackward(model.parameters(), CompactAdamW),
    "GaLoreAdamW8bit": lambda model: optlab.optim.GaLoreAdamW8bit(model.parameters()),
}
CHANGES = {
    "checkpoint_blocks": optlab.nn.checkpoint_blocks,
    "chunk_loss": partial(optlab.nn.chunk_loss, loss=loss_fn),
    "add_lora": optlab.nn.add_lora,
    "convert_fp8": optlab.nn.convert_fp8,
    "convert_int8_matmuls": optlab.nn.convert_int8_matmuls,
    "bnb-embedding": lambda model: optlab.nn.replace_embedding(model, "bnb-embedding"),
    **{
        kind: lambda model, kind=kind: optlab.nn.replace_linear(model, kind)
        for kind in ("bitnet", "qat-int8", "int8", "nf4")
    },
}

found = {name: outcome(partial(create, name)) for name in catalog.techniques("optimizer")}
found |= {name: outcome(make) for name, make in CLASSES.items()}
found |= {name: outcome(change=change) for name, change in CHANGES.items()}
found["numpy"] = importlib.util.find_spec("numpy") is not None
print(json.dumps(found, indent=0))
