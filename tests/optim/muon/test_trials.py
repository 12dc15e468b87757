"""`compact-muon` in the harness: its evidence and its predicted bytes."""

import pytest
from support.muon import Mixed, fit
from support.trials import trial, verdict

from optlab import catalog
from optlab.catalog.technique import TensorShape
from optlab.optim import CompactMuon, create
from optlab.worker.meters.storage import state_of, total_bytes


@pytest.mark.parametrize("axes", [{"precision": "bf16-master"}, {"update": "in-backward"}], ids=str)
def test_a_trial_records_what_updated_each_tensor(axes):
    result = trial(optimizer="compact-muon", **axes)
    assert result.status == "ok", result.reason
    found = result.details["compact_muon"]
    assert found["blocks.0.attn.qkv.weight"] == "Muon on 64 x 64 + 64 x 64 + 64 x 64"
    assert found["embedding.weight"] == "AdamW"


def test_a_trial_that_orthogonalises_nothing_is_inactive(monkeypatch):
    add = CompactMuon.add_param_group
    monkeypatch.setattr(
        CompactMuon, "add_param_group", lambda s, g: add(s, g | {"use_muon": False})
    )
    result = trial(optimizer="compact-muon")
    assert [each.claim for each in result.evidence if not each.holds] == ["orthogonalised updates"]


def test_the_plan_allows_fsdp2_and_refuses_flat_vectors():
    assert verdict(optimizer="compact-muon", parallel="fsdp2").reason is None
    flat = {"name": "bf16-master", "flatten": True}
    assert "whole matrices" in verdict(optimizer="compact-muon", precision=flat).reason


@pytest.mark.parametrize("options", [{}, {"normalize_rows": False}, {"transposed": True}], ids=str)
def test_the_closed_form_is_the_state_s_size(options):
    model, entry = Mixed(), catalog.find("optimizer", "compact-muon")
    optimizer = create("compact-muon", model)
    for group in optimizer.param_groups:
        group.update(options, split=())
    fit(model, optimizer, 1)
    shapes = [TensorShape(p.shape, 4, g) for g in optimizer.param_groups for p in g["params"]]
    assert total_bytes(state_of(optimizer)) == sum(map(entry.state_bytes, shapes))
