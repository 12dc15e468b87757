import pytest
from support import simulated
from support.compiling import clean_compiler
from support.trials import trial, verdict

from optlab.worker.treatments import cross_entropy

LLAMA = {"name": "llama", "size": "tiny", "depth": 1, "vocab": 4096, "context": 64}
SHORT = {"steps": 4, "eval_samples": 4, "eval_every": 0}


def test_it_keeps_the_losses_and_the_flops_and_lowers_the_peak():
    train = SHORT | {"batch_size": 16, "eval_samples": 16}
    full, chunked = (trial(LLAMA, train, cross_entropy=name) for name in ("full", "chunked"))
    assert chunked.status == "ok", chunked.reason
    assert [*chunked.losses, chunked.val_loss] == pytest.approx([*full.losses, full.val_loss])
    assert chunked.timing.flops_per_step == full.timing.flops_per_step
    assert chunked.figures["held_logit_share"] == 1 / 8
    # The full loss holds the log-probabilities and two gradients of their size; chunks hold two.
    logits = 16 * 64 * 4096 * 4
    saved = full.memory.peak_bytes - chunked.memory.peak_bytes
    assert saved == pytest.approx((3 - 2 / 8) * logits, rel=0.1)


@pytest.mark.parametrize(
    "axes",
    [
        {"precision": "fp16-mixed"},
        {"precision": "bf16-true", "checkpointing": "recompute"},
        {"update": "in-backward"},
        {"compile": {"name": "aot-eager", "fullgraph": True}},
    ],
    ids=str,
)
def test_it_trains_as_the_full_loss_does_beside_other_techniques(axes):
    small = {"name": "gpt", "size": "tiny", "depth": 1, "context": 16}
    with clean_compiler():
        chunked = trial(small, SHORT, cross_entropy="chunked", **axes)
    assert chunked.status == "ok", chunked.reason
    full = trial(small, SHORT, **axes | {"compile": "eager"})
    assert chunked.losses == pytest.approx(full.losses, rel=2e-3)


def test_it_never_waits_for_the_device():
    train = SHORT | {"steps": 8}
    seen = simulated.trial(LLAMA | {"context": 8}, train, cross_entropy="chunked")
    assert (seen.result.status, seen.timed_waits) == ("ok", {})


def test_one_chunk_or_none_is_inactive(monkeypatch):
    whole = trial(train=SHORT, cross_entropy={"name": "chunked", "chunk_size": 10**6})
    monkeypatch.setattr(cross_entropy, "chunk_loss", lambda model, loss: loss)
    for result in (whole, trial(train=SHORT, cross_entropy="chunked")):
        assert result.status == "inactive"
        assert "only a part of the logits" in result.reason


def test_a_workload_that_is_no_language_model_is_refused():
    result = trial({"name": "mlp", "size": "tiny"}, SHORT, cross_entropy="chunked")
    assert result.status == "invalid"
    assert "it is for language models" in result.reason


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"parallel": {"name": "deepspeed", "stage": 3}}, "only while that layer runs"),
        ({"measure": "inference"}, "computes no loss"),
        ({"measure": "optimizer-step"}, "times no loss"),
    ],
)
def test_the_plan_refuses_it_where_it_cannot_act(settings, words):
    found = verdict(cross_entropy="chunked", **settings)
    assert found.status == "invalid"
    assert words in found.reason
