import dataclasses

import pytest
from support import tiny_models
from support.swapped_trials import failed_claims, ok, trial, verdict

from optlab.nn import checkpointing as library
from optlab.worker.treatments import checkpointing

DEEP = {"shape": {"depth": 8, "dropout": 0.3}, "train": {"batch_size": 32, "steps": 3}}


@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed"])
def test_the_run_is_the_same_with_a_lower_measured_peak(precision):
    plain = ok(precision=precision, **DEEP)
    recomputed = ok(precision=precision, checkpointing="recompute", **DEEP)
    assert (recomputed.losses, recomputed.val_loss) == (plain.losses, plain.val_loss)
    assert recomputed.memory.peak_bytes < 0.7 * plain.memory.peak_bytes
    assert recomputed.figures["saved_activation_share"] < 0.4


def test_without_recomputation_it_is_inactive(monkeypatch):
    monkeypatch.setattr(library, "_recompute", lambda block, run, values: run(*values))
    assert failed_claims(checkpointing="recompute") == "fewer bytes saved for backward"


def test_a_name_that_matches_no_block_is_invalid():
    result = trial(checkpointing={"name": "recompute", "blocks": "layers"})
    assert (result.status, "'layers' matches no module" in result.reason) == ("invalid", True)


def test_the_workloads_blocks_are_checkpointed_unless_the_suite_names_others(monkeypatch):
    def declare(choose):
        def workload():
            made = original()
            return dataclasses.replace(made, blocks=choose(made.model))

        monkeypatch.setattr(tiny_models, "workload", workload)

    original = tiny_models.workload
    declare(lambda model: [model.blocks[1]])
    assert ok(checkpointing="recompute").details["checkpointing"] == ["blocks.1"]
    named = ok(checkpointing={"name": "recompute", "blocks": "blocks.0"})
    assert named.details["checkpointing"] == ["blocks.0"]
    declare(lambda model: [tiny_models.Block(4, 0)])
    result = trial(checkpointing="recompute")
    assert (result.status, "not inside the model" in result.reason) == ("invalid", True)


def test_offload_needs_a_device_and_is_inactive_where_nothing_leaves_one():
    assert verdict(checkpointing="offload").status == "unavailable"
    assert verdict(checkpointing="offload", on={"device": "cuda"}).status == "runnable"
    assert failed_claims(checkpointing="offload") == "saved inputs to go to pinned host memory"


def test_offload_counts_each_blocks_input(monkeypatch):
    monkeypatch.setattr(checkpointing, "leaves_device", lambda target, source: target.ndim == 3)
    assert ok(checkpointing="offload").figures["offloaded_bytes"] == 2 * (2 * 15 * 32 * 4)
    monkeypatch.setattr(library, "to_host", lambda x: x.detach())
    assert failed_claims(checkpointing="offload") == "saved inputs to go to pinned host memory"


@pytest.mark.gpu
def test_offload_on_cuda_holds_less_than_recompute():
    kept, moved = (ok(device="cuda", checkpointing=x, **DEEP) for x in ("recompute", "offload"))
    assert moved.losses == pytest.approx(kept.losses, rel=1e-4)
    assert moved.memory.activation_bytes < kept.memory.activation_bytes
