"""Code that exists only in a notebook's cells."""

import itertools
import linecache

_numbers = itertools.count()

CELL = """
import dataclasses, enum, functools, typing
from random import random
import numpy, optlab, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SCALE = 2.0
WORDS = {"alpha", "beta", ("gamma", 1)}
torch.manual_seed(0)
x = torch.randn(32, 4)
offsets = numpy.arange(4.0)
data = TensorDataset(x, x.sum(1, keepdim=True))

class Kind(enum.Enum):
    PLAIN = 1

@dataclasses.dataclass
class Config:
    width: int = 8
    kind: Kind = Kind.PLAIN

class Batch(typing.NamedTuple):
    x: torch.Tensor
    y: torch.Tensor

def squash(x):
    return x.tanh() * SCALE

class Net(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.stem, self.head = nn.Linear(4, config.width), nn.Linear(config.width, 1)
        self.register_buffer("offsets", torch.tensor(offsets).float())
        self.stem.register_forward_hook(lambda module, inputs, output: output + 1)

    def forward(self, x):
        return self.head(squash(self.stem(x + self.offsets)))

def collate(samples):
    return Batch(*map(torch.stack, zip(*samples)))

def loss(model, batch, power=2):
    assert "alpha" in WORDS and "b" in {"a", "b", "c"}
    return ((model(batch.x) - batch.y) ** power).mean()

loader = DataLoader(data, 4, shuffle=True, collate_fn=collate)
config = Config()

def make(shift=0):
    model = Net(config)
    model.offsets += shift + random()
    return optlab.Workload(model, loss, loader, loader)

built = optlab.Workload(Net(config), loss, loader, loader)

class Sign(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                param.sub_(param.grad.sign(), alpha=group["lr"])
"""


def run_cell(source=CELL, names=None):
    """The notebook's names afterwards. As in a kernel, each run has a file name of its own."""
    names = {"__name__": "__main__"} if names is None else names
    file = f"<cell {next(_numbers)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), names)
    return names
