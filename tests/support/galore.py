"""Small models and loops for the GaLore tests."""

import io

import torch
from torch import nn

from optlab.optim.galore import GaLoreAdafactor, GaLoreAdamW, GaLoreAdamW8bit, QGaLoreAdamW8bit

OPTIMIZERS = [GaLoreAdamW, GaLoreAdafactor, GaLoreAdamW8bit, QGaLoreAdamW8bit]
PROJ_TYPES = ["std", "reverse_std", "right", "left", "full"]


def small_model(seed=0, dtype=torch.float32):
    """A tall matrix and a wide one to project, and a head."""
    torch.manual_seed(seed)
    layers = nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, 4)
    return nn.Sequential(*layers).to(dtype)


def loss_at(model, step):
    """The loss of a regression batch that depends on the step alone."""
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(step))
    inputs = inputs.to(next(model.parameters()).device)
    outputs = model(inputs.to(next(model.parameters()).dtype))
    return (outputs.float() - inputs[:, :4].sin()).square().mean()


def train(model, optimizer, steps, scheduler=None):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        loss = loss_at(model, step)
        getattr(optimizer, "backward", torch.Tensor.backward)(loss)
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
        losses.append(loss.item())
    return losses


def through_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_identical(first, second):
    """Nested containers hold the same values, and their tensors the same dtypes and bits."""
    if isinstance(first, torch.Tensor):
        torch.testing.assert_close(first, second, rtol=0, atol=0)
    elif isinstance(first, dict):
        assert first.keys() == second.keys()
        for key in first:
            assert_identical(first[key], second[key])
    elif isinstance(first, list | tuple):
        for pair in zip(first, second, strict=True):
            assert_identical(*pair)
    else:
        assert first == second
