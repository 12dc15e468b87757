"""Muon states that were saved when a head of several layers was still under Muon."""

import copy
from collections import OrderedDict

import pytest
import torch
from support.ranked import run_ranked
from support.resumable import sitting
from support.trials import cell as make_cell
from torch import nn
from torch.utils.data import TensorDataset

from optlab import Workload, optim
from optlab.optim.muon import MuonWithAdamW


def make(groups):
    return MuonWithAdamW(groups, lr=0.01, adamw_lr=0.003)


WRAPPERS = {
    "plain": (make, torch.float32),
    "master": (lambda groups: optim.MasterWeights(groups, make), torch.bfloat16),
    "lean": (lambda groups: optim.MemoryEfficientFP16(groups, make), torch.bfloat16),
    "in-backward": (lambda groups: optim.InBackward(groups, make), torch.float32),
    "both": (
        lambda groups: optim.InBackward(groups, lambda one: optim.MasterWeights(one, make)),
        torch.bfloat16,
    ),
}


def build(embedding, dtype):
    torch.manual_seed(0)
    parts = {"embed": nn.Embedding(4, 4)} if embedding else {}
    parts |= {"head": nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), "body": nn.Linear(4, 4)}
    return nn.Sequential(OrderedDict(parts)).to(dtype)


def earlier_groups(model):
    layers = [*model.head, model.body]
    groups = [{"params": [layer.weight for layer in layers], "use_muon": True}]
    groups += [{"params": [x.weight], "use_muon": False} for x in model if type(x) is nn.Embedding]
    return [*groups, {"params": [x.bias for x in layers], "weight_decay": 0.0, "use_muon": False}]


def train(model, optimizer):
    inputs = torch.arange(4) if hasattr(model, "embed") else torch.eye(4).to(model.body.weight)
    for _ in range(2):
        optimizer.zero_grad()
        model(inputs).square().sum().backward()
        optimizer.step()


@pytest.mark.filterwarnings("ignore:This state comes from")
@pytest.mark.parametrize("earlier", [True, False])
@pytest.mark.parametrize("embedding", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_state_continues_exactly_under_the_groups_it_was_saved_from(wrapper, embedding, earlier):
    wrap, dtype = WRAPPERS[wrapper]
    model = build(embedding, dtype)
    optimizer = wrap(earlier_groups(model) if earlier else optim.param_groups("muon", model))
    train(model, optimizer)
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    for _ in range(2):  # A state that is saved again after the move loads too.
        resumed = build(embedding, dtype)
        resumed.load_state_dict(weights)
        other = wrap(optim.param_groups("muon", resumed))
        other.load_state_dict(state)
        train(model, optimizer)
        train(resumed, other)
        torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
        weights, state = copy.deepcopy((resumed.state_dict(), other.state_dict()))


def test_muon_warns_where_it_cannot_tell_the_output_layer():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    with pytest.warns(UserWarning, match="muon recognised no output layer"):
        optim.create("muon", model)
    with pytest.warns(UserWarning, match="muon cannot tell .* without the model"):
        optim.create("muon", model.parameters())


def workload():
    data = TensorDataset(torch.randn(32, 4))
    model = build(False, torch.float32)
    return Workload(model, lambda model, batch: model(batch[0]).square().mean(), data, data)


@pytest.mark.filterwarnings("ignore:This state comes from")
@pytest.mark.parametrize("precision", ["fp32", "bf16-master"])
def test_a_trial_resumes_a_checkpoint_of_the_earlier_groups(precision, tmp_path, monkeypatch):
    cell = {"workload": {"target": f"{__file__}:workload"}, "precision": precision}
    cell["optimizer"] = {"name": "muon", "adamw_lr": 0.01}
    with monkeypatch.context() as patch:
        patch.setattr("optlab.optim.muon.muon_groups", lambda model, **_: earlier_groups(model))
        unbroken = sitting(None, **cell)
        sitting(tmp_path, 4, **cell)
    resumed = sitting(tmp_path, **cell)
    assert (resumed.status, resumed.details["resumed_at"]) == ("ok", [4])
    assert resumed.losses == unbroken.losses != sitting(None, **cell).losses
    assert any("chose other layers for Muon" in note for note in resumed.notes)


@pytest.mark.slow
def test_deepspeed_resumes_the_master_weights_of_the_earlier_groups(tmp_path):
    pytest.importorskip("deepspeed")
    made = make_cell(
        {"target": f"{__file__}:workload"},
        {"steps": 6},
        optimizer={"name": "muon", "adamw_lr": 0.01},
        precision="bf16-master",
        parallel={"name": "deepspeed", "stage": 0},
    )
    broken = {"cell": made, "folder": str(tmp_path)}
    ran = run_ranked(
        {
            "unbroken": {"cell": made, "patch": "earlier_muon_groups"},
            "stopped": broken | {"patch": "stopping_with_earlier_muon_groups"},
            "resumed": broken,
        }
    )
    assert ran["resumed"].details.get("resumed_at"), ran["resumed"].reason
    assert ran["resumed"].losses == ran["unbroken"].losses
