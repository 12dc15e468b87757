"""A small model with everything that the techniques act on, and a user's own optimizer."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import optlab


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(64, 64)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(64, 64)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def loss(model, batch):
    tokens, targets = batch
    return nn.functional.cross_entropy(model(tokens).float(), targets)


def make():
    tokens = torch.arange(64)
    data = TensorDataset(tokens, (tokens * 7 + 3) % 64)
    return optlab.Workload(model=Model(), loss=loss, train=data, val=data)


class Unusual(nn.Module):
    """It has no repeated blocks, and a dropout that is switched off."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(64, 64), nn.Linear(64, 64)
        self.first, self.dropout = Block(), nn.Dropout().eval()
        self.second = nn.Sequential(nn.Linear(64, 64), nn.Tanh())

    def forward(self, tokens):
        return self.head(self.dropout(self.second(self.first(self.embedding(tokens)))))


def make_unusual():
    model, data = Unusual(), make().train
    blocks = [model.first, model.second]
    return optlab.Workload(model, loss, data, data, blocks=blocks, count=lambda x: int(x[0].sum()))


class ByName(torch.optim.SGD):
    """It needs the names and the model."""

    def __init__(self, params, model, lr=0.05):
        names = dict(model.named_parameters())
        for group in params:
            group["momentum"] = 0.5 * all(names[name].ndim > 1 for name in group["param_names"])
        super().__init__(params, lr)


class Descent(torch.optim.SGD):
    def __init__(self, params, lr, note=""):
        super().__init__(params, lr, momentum=0.5)


class SecondOrder(torch.optim.SGD):
    """It differentiates the gradient, and unlike the published ones draws no random numbers."""

    needs_gradient_graph = True

    def __init__(self, params, lr=0.1):
        super().__init__(params, lr)

    def step(self, closure=None):
        loss = closure and closure()
        params = [param for group in self.param_groups for param in group["params"]]
        with torch.enable_grad():
            curvatures = torch.autograd.grad(sum(p.grad.square().sum() for p in params), params)
        for param, curvature in zip(params, curvatures, strict=True):
            param.grad = param.grad.detach() + 0.1 * curvature
        super().step()
        return loss
