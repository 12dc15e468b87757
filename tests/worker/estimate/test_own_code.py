"""Estimates of users' own workloads and optimizers, beside real runs."""

import pytest
import torch
from support.estimates import SHORT, estimated, target
from support.trials import cell, trial
from torch import nn
from torch.nn import functional as F

import optlab
from optlab.worker.estimate.peaks import estimate


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.router, self.experts = nn.Linear(width, 2), nn.ModuleList()
        self.experts.extend(nn.Linear(width, width) for _ in range(2))

    def forward(self, x):
        choice, out = self.router(x).argmax(-1), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            out[choice == index] = expert(x[choice == index]).tanh()
        return out


def make(kind, width=256):
    lengths = [500 if kind == "ragged" and index == 7 else 64 for index in range(40)]
    data = [torch.randint(50, (length,)) for length in lengths]
    middle = {"experts": lambda: Experts(width), "lazy": lambda: nn.LazyLinear(width)}
    model = nn.Sequential(
        nn.Embedding(50, width, sparse=kind == "sparse"),
        middle.get(kind, lambda: nn.Linear(width, width))(),
        nn.Linear(width, 50),
    )
    teacher = kind == "teacher" and nn.Sequential(nn.Embedding(50, 4096), nn.Linear(4096, 50))

    def loss(model, tokens):
        logits = model(tokens)
        if teacher:
            with torch.inference_mode():
                wanted = teacher(tokens)
            return F.mse_loss(logits, wanted.clone())
        if kind == "masked":
            return F.cross_entropy(logits[tokens >= 0], tokens[tokens >= 0])
        if kind == "logs":
            float(logits.detach().mean())
        if kind == "branches" and logits.max() > 1e9:
            return logits.sum()
        if kind == "lists":
            logits.argmax(-1).tolist()
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    def collate(samples):
        return nn.utils.rnn.pad_sequence(samples, batch_first=True)

    return optlab.Workload(model, loss, data, data[:4], collate=collate)


class SignDescent(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad.isfinite().all() and not param.grad.isnan().any():
                    old = self.state[param].get("history", param.new_zeros(5, *param.shape))
                    self.state[param]["history"] = old = torch.cat([old[1:], param.grad[None]])
                    param.sub_(old.mean(0).sign(), alpha=group["lr"] / max(1, old.norm().item()))


def own(kind, **options):
    return {"target": f"{__file__}:make", "kind": kind, **options}


@pytest.mark.parametrize(
    ("kind", "basis", "note"),
    [
        ("teacher", "traced", None),
        ("masked", "traced", None),
        ("lazy", "traced", None),
        ("ragged", "traced", "Batches differ in size"),
        ("logs", "traced", "reads a number"),
        ("branches", "extrapolated", "reads a condition"),
        ("lists", "extrapolated", "reads a condition"),
        ("experts", "extrapolated", "depends on values"),
        ("sparse", "extrapolated", "sparse"),
    ],
)
def test_a_users_workload(kind, basis, note):
    train = {"batch_size": 16}
    found = estimated(own(kind), train, optimizer={"name": "sgd", "weight_decay": 0, "momentum": 0})
    result = trial(
        own(kind), SHORT | train, optimizer={"name": "sgd", "weight_decay": 0, "momentum": 0}
    )
    assert found.basis == basis
    assert note in found.notes[0] if note else not found.notes
    within = 0.03 if basis == "traced" else 0.15
    assert found.peak_bytes == pytest.approx(result.memory.peak_bytes, rel=within)


def test_a_users_optimizer():
    optimizer = {"target": f"{__file__}:SignDescent"}
    found = estimated(own("plain"), optimizer=optimizer)
    measured = trial(own("plain"), SHORT, optimizer=optimizer).memory
    assert (found.peak_phase, found.state_bytes) == ("update", 5 * found.weight_bytes)
    assert found.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.03)


def test_a_real_run_that_grows_too_large_is_given_up(monkeypatch):
    monkeypatch.setattr("optlab.worker.estimate.fake.MOST_REAL_BYTES", 10**6)
    assert "too large to try here" in estimate(cell(own("experts"), SHORT), target()).memory_reason


def test_a_large_model_that_needs_values_gets_a_reason():
    found = estimate(cell(own("experts", width=2**16), SHORT), target("cuda"))
    assert found.peak_bytes is None
    assert "cannot be traced without values" in found.memory_reason
    assert "optlab run" in found.memory_reason
