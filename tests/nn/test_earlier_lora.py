"""LoRA weights that were saved when the head was taken to be one layer, and was frozen."""

import copy
from collections import OrderedDict

import pytest
import torch
from support.resumable import sitting
from torch import nn
from torch.utils.data import TensorDataset

from optlab import Workload
from optlab.nn import add_lora, load_weights, lora_state_dict
from optlab.nn.earlier_lora import earlier_heads
from optlab.worker.treatments.lora import LoRA

pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:These (weights come from|adapters were saved)")
EARLIER_TARGETS = {"deep head": ["body", "head.0", "head.1"], "hidden fc": ["body", "out"]}


def build(kind="deep head"):
    torch.manual_seed(0)
    first, second, third = (nn.Linear(4, 4) for _ in range(3))
    if kind == "deep head":
        return nn.Sequential(OrderedDict(body=first, head=nn.Sequential(second, third)))
    return nn.Sequential(OrderedDict(body=first, fc=second, out=third))


def trainable(model):
    return {name for name, param in model.named_parameters() if param.requires_grad}


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("earlier", [True, False])
@pytest.mark.parametrize("kind", EARLIER_TARGETS)
def test_saved_adapters_load_whole(kind, earlier, whole):
    saved, model = build(kind), build(kind)
    add_lora(saved, alpha=3, targets=EARLIER_TARGETS[kind] if earlier else None)
    for name in trainable(saved):
        nn.init.normal_(saved.get_parameter(name))
    add_lora(model, alpha=3)
    model = copy.deepcopy(model)
    assert (trainable(model) != trainable(saved)) == earlier
    if whole:
        load_weights(model, saved.state_dict())
    else:
        model.load_state_dict(lora_state_dict(saved), strict=False)
    assert trainable(model) == trainable(saved)
    assert torch.equal(model(torch.eye(4)), saved(torch.eye(4)))


def workload():
    model, data = build(), TensorDataset(torch.randn(32, 4))
    return Workload(model, lambda model, batch: model(batch[0]).square().mean(), data, data)


def test_a_trial_resumes_and_starts_from_earlier_adapters(tmp_path, monkeypatch):
    cell = {"workload": {"target": f"{__file__}:workload"}, "adapter": "lora"}
    with monkeypatch.context() as patch:
        patch.setattr("optlab.nn.lora.find_heads", lambda model: [])
        unbroken = sitting(tmp_path / "whole", train={"keep_checkpoint": True}, **cell)
        sitting(tmp_path, 4, **cell)
    resumed = sitting(tmp_path, **cell)
    assert (resumed.status, resumed.details["resumed_at"]) == ("ok", [4])
    assert resumed.losses == unbroken.losses
    kept = tmp_path / "whole" / unbroken.details["checkpoint"]
    started = sitting(None, train={"init_from": str(kept)}, **cell)
    assert started.curves["val_loss"].values[0] == unbroken.val_loss
    assert any("chose other layers for LoRA" in note for note in started.notes)


class TinyForSequenceClassification(nn.Sequential):
    base_model_prefix = "dense"

    def __init__(self, deep):
        torch.manual_seed(0)
        head = nn.Linear(4, 4)
        if deep:
            head = nn.Sequential(OrderedDict(dense=nn.Linear(4, 4), out_proj=head))
        super().__init__(OrderedDict(dense=nn.Linear(4, 4), classifier=head))


def as_released(patch):
    patch.setattr("optlab.nn.lora.task_heads", lambda model: [])
    patch.setattr("optlab.nn.lora.find_heads", earlier_heads)
    patch.setattr(LoRA, "state_dict", lambda self: {})


@pytest.mark.parametrize("earlier", [True, False])
@pytest.mark.parametrize(
    ("deep", "targets"),
    [(False, None), (False, "dense"), (True, None), (True, "dense"), (True, "classifier.dense")],
)
def test_a_classifier_trains_what_its_saved_adapters_trained(monkeypatch, deep, targets, earlier):
    saved, model = TinyForSequenceClassification(deep), TinyForSequenceClassification(deep)
    with monkeypatch.context() as patch:
        if earlier:
            as_released(patch)
        add_lora(saved, targets=targets)
    for name in trainable(saved):
        nn.init.normal_(saved.get_parameter(name))
    add_lora(model, targets=targets)
    assert not model.load_state_dict(lora_state_dict(saved), strict=False).unexpected_keys
    assert trainable(model) == trainable(saved)
    assert torch.equal(model(torch.eye(4)), saved(torch.eye(4)))


def classifier(deep):
    model, data = TinyForSequenceClassification(deep), TensorDataset(torch.randn(32, 4))
    return Workload(model, lambda model, batch: model(batch[0]).square().mean(), data, data)


@pytest.mark.parametrize(("deep", "earlier"), [(False, True), (True, True), (False, False)])
def test_a_classifier_resumes_twice_with_its_head_as_it_was(tmp_path, monkeypatch, deep, earlier):
    cell = {"workload": {"target": f"{__file__}:classifier", "deep": deep}, "adapter": "lora"}
    with monkeypatch.context() as patch:
        if earlier:
            as_released(patch)
        unbroken = sitting(tmp_path / "whole", train={"keep_checkpoint": True}, **cell)
        sitting(tmp_path, 3, **cell)
    sitting(tmp_path, 6, **cell)
    resumed = sitting(tmp_path, **cell)
    assert (resumed.status, resumed.details["resumed_at"]) == ("ok", [3, 6])
    assert resumed.losses == unbroken.losses
    assert any("kept it frozen" in note for note in resumed.notes) == earlier
    kept = tmp_path / "whole" / unbroken.details["checkpoint"]
    started = sitting(None, train={"init_from": str(kept)}, **cell)
    assert started.curves["val_loss"].values[0] == unbroken.val_loss
