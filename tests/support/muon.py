"""What the tests of Muon share: a float64 oracle, and a model with every kind of tensor."""

import torch
from torch import nn

from optlab.optim import CompactMuon
from optlab.optim.fused.muon.polar import COEFFICIENTS


def polar(matrix, coefficients="polar-express"):
    """What five rounds make of a matrix, through its singular values in float64."""
    u, s, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.norm(dim=-1, keepdim=True)
    for number, (a, b, c) in enumerate(COEFFICIENTS[coefficients]):
        if number == 3 and max(matrix.shape[-2:]) > 1.5 * min(matrix.shape[-2:]):
            s = s / 1.15
        s = a * s + b * s**3 + c * s**5
    return u * s.unsqueeze(-2) @ v


def first_update(matrix):
    """At lr 1 with balanced rows: the running averages are then the rows' own squares."""
    update = polar(matrix)
    rows = update / update.norm(dim=1, keepdim=True)
    return 0.2 * max(matrix.shape) ** 0.5 * rows * update.norm() / rows.norm()


def distance(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(3, 10, 9) / 3)

    def forward(self, x):
        return torch.einsum("bi,eoi->bo", x, self.gate_up_proj)


class Mixed(nn.Module):
    """Over two ranks its rows split unevenly, and one rank has none of `gate`."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(11, 5)
        self.conv = nn.Conv2d(5, 7, 2)
        self.qkv = nn.Linear(7, 21)
        self.gate = nn.Linear(21, 1)
        self.down = nn.Linear(21, 9)
        self.experts = Experts()
        self.head = nn.Linear(10, 11)

    def forward(self, tokens):
        x = self.conv(self.embedding(tokens).view(-1, 2, 2, 5).permute(0, 3, 1, 2)).flatten(1)
        x = self.qkv(x.tanh()).tanh()
        return self.head(self.experts(self.down(x * self.gate(x).sigmoid()).tanh()))


TOKENS = torch.randint(11, (256, 4), generator=torch.Generator().manual_seed(0))


def loss_of(model, tokens=TOKENS):
    return nn.functional.cross_entropy(model(tokens).float(), tokens[:, 0])


def fit(model, optimizer, steps, tokens=TOKENS):
    for _ in range(steps):
        optimizer.zero_grad()
        getattr(optimizer, "backward", torch.Tensor.backward)(loss_of(model, tokens))
        optimizer.step()
    return weights(model)


def weights(model):
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([p.detach().float().flatten() for p in whole])


def trained(steps=3, dtype=torch.float32, **options):
    model = Mixed().to(dtype)
    optimizer = CompactMuon(model, **options)
    fit(model, optimizer, steps)
    return optimizer
