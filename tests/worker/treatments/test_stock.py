"""The evidence of torch's precisions and of the libraries' optimizers."""

import pytest
import torch
from support.toys import toy
from support.trials import GPT, trial

from optlab.catalog.optimizers import bnb, stock, tuning_free
from optlab.optim.muon import MuonWithAdamW
from optlab.worker.treatments import optimizer, precision

NAMES = [entry.name for family in (stock, bnb, tuning_free) for entry in family.ENTRIES]


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("paged")])
def test_each_optimizer_learns_at_its_defaults(name):
    result = trial(
        {"name": "mlp", "size": "tiny"},
        {"steps": 120, "batch_size": 16, "eval_samples": 64, "eval_every": 0},
        optimizer=name,
    )
    assert result.status == "ok", result.reason
    assert result.val_loss < 0.9 * result.curves["val_loss"].values[0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_each_optimizer_runs_on_cuda(name):
    result = trial(GPT | {"width": 256}, {"steps": 30}, optimizer=name, device="cuda")
    assert result.status == "ok", result.reason


@pytest.mark.parametrize(
    ("axes", "words"),
    [
        ({"optimizer": "adamw-8bit"}, "expected state in 8 bits or fewer"),
        ({"optimizer": "paged-adamw-8bit"}, "expected state in paged memory"),
        ({"optimizer": {"target": "support.toys:Idle"}}, "expected the trainable weights to move"),
        ({"optimizer": {"name": "prodigy", "growth_rate": 1, "lr": 1e-9}}, "expected d to grow"),
        ({"precision": "tf32"}, "expected operands rounded to TF32"),
    ],
)
def test_a_technique_that_does_nothing_is_inactive(axes, words):
    result = trial(toy("regression"), **axes)
    assert result.status == "inactive"
    assert words in result.reason


def unfused(monkeypatch):
    construct = optimizer.construct
    monkeypatch.setattr(
        optimizer, "construct", lambda e, g, o, *more: construct(e, g, o | {"fused": False}, *more)
    )


def no_muon(monkeypatch):
    add = MuonWithAdamW.add_param_group
    monkeypatch.setattr(
        MuonWithAdamW, "add_param_group", lambda s, g: add(s, g | {"use_muon": False})
    )


def no_averaging(monkeypatch):
    monkeypatch.setattr("schedulefree.AdamWScheduleFree.eval", lambda self: None)


def no_scaler(monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *args, **_: scaler(*args, enabled=False))


def no_autocast(monkeypatch):
    monkeypatch.setattr(precision.Precision, "forward_context", lambda self: None)


def no_cast(monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "bfloat16", lambda self: self)


@pytest.mark.parametrize(
    ("disable", "axes", "words"),
    [
        (unfused, {"optimizer": "adamw-fused"}, "the fused kernel"),
        (no_muon, {"optimizer": "muon"}, "orthogonalised updates"),
        (no_averaging, {"optimizer": "schedulefree-adamw"}, "averaged weights"),
        (no_scaler, {"precision": "fp16-mixed"}, "a scaled loss"),
        (no_autocast, {"precision": "bf16-mixed"}, "matmuls in bfloat16"),
        (no_cast, {"precision": "bf16-true"}, "weights in bfloat16"),
    ],
)
def test_a_disabled_technique_is_inactive(monkeypatch, disable, axes, words):
    assert trial(train={"steps": 3}, **axes).status == "ok"
    disable(monkeypatch)
    result = trial(train={"steps": 3}, **axes)
    assert result.status == "inactive"
    assert words in result.reason


def test_a_users_optimizer_keeps_its_own_defaults():
    result = trial(toy("regression"), optimizer="support.toys:Sign")
    assert (result.status, result.lr) == ("ok", 0.003)
