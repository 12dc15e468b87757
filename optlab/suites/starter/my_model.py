"""A workload to replace with your own: a small classifier of handwritten digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import optlab


def make(width: int) -> optlab.Workload:
    """Called in each trial's process, after seeding, with the options that the suite gives."""
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    return optlab.Workload(
        model=nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 10)),
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]).float(), batch[1]),
        train=TensorDataset(images[:1500], labels[:1500]),
        val=TensorDataset(images[1500:], labels[1500:]),
    )
