import pytest
import torch
from support.compiling import net
from support.timed import fake_clock, spend, timed
from support.trials import GPT, trial, verdict

from optlab.worker.meters import throughput
from optlab.worker.train import step_alone

VALUES = 64 * 64
GALORE = {"name": "galore-adamw", "rank": 8, "target_modules": ["0"]}


@pytest.fixture(autouse=True)
def _small_copies(monkeypatch):
    monkeypatch.setattr(throughput, "_CPU_BYTES", 2**16)


def step(workload=None, train=None, **axes):
    result = trial(workload or timed(), train, "optimizer-step", **axes)
    assert result.status == "ok", result.reason
    return result


@pytest.mark.parametrize("accumulation", [1, 3])
def test_only_steady_updates_are_timed(monkeypatch, accumulation):
    monkeypatch.setattr(step_alone, "copy_bytes_per_second", lambda device: 1e6)
    optimizer = {"target": "support.timed:SlowSGD", "lr": 0.1}
    with fake_clock():
        result = step(train={"accumulation": accumulation}, optimizer=optimizer)
    assert result.timing.step_seconds == pytest.approx(0.25)
    assert result.timing.untimed_seconds == pytest.approx(50 + 4 * 0.25)
    assert sum(steps for steps, _ in result.timing.blocks) == 12
    # Plain SGD reads a gradient, and reads and writes a weight.
    assert result.figures["bandwidth_share"] == pytest.approx(12 * VALUES / 0.25 / 1e6)
    assert result.val_loss is None


def test_a_copy_counts_its_reads_and_its_writes(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, source: spend(2))
    with fake_clock():
        assert throughput.copy_bytes_per_second(torch.device("cpu")) == pytest.approx(2**16)


@pytest.mark.parametrize(
    ("axes", "state", "moved"),
    [
        ({"optimizer": "adamw"}, 8, 4 + 2 * 4 + 2 * 8),
        ({"optimizer": "sgd"}, 4, 4 + 2 * 4 + 2 * 4),
        ({"precision": "bf16-true"}, 4, 2 + 2 * 2 + 2 * 4),
        ({"precision": "bf16-master"}, 12, 2 + 2 + 2 * 12),  # the bf16 weight is only written
        ({"optimizer": "prodigy"}, 16, 4 + 2 * 4 + 2 * 12 + 4),  # its starting point is only read
        ({"optimizer": GALORE}, 1.5, 4 + 2 * 4 + 2 * 1 + 0.5),  # and so is a basis
    ],
)
def test_bytes_match_the_closed_forms(monkeypatch, axes, state, moved):
    monkeypatch.setattr(step_alone, "_LONGEST_ADDED_PERIOD", 0)
    figures = step(**axes).figures
    assert figures["bytes_per_parameter"] == pytest.approx(state)
    assert figures["moved_bytes"] == moved * VALUES


def test_the_peak_leaves_out_the_activations():
    small, large = (step(train={"batch_size": n}, optimizer="adamw-fused") for n in (1, 512))
    assert small.memory.peak_bytes == pytest.approx(16 * VALUES, abs=256)
    assert large.memory.peak_bytes == small.memory.peak_bytes
    assert large.memory.grad_bytes == 4 * VALUES
    assert step(optimizer="adamw").memory.peak_bytes >= 20 * VALUES  # with a temporary


def test_galore_is_timed_over_whole_periods():
    result = step(optimizer=GALORE | {"update_proj_gap": 10})
    assert sum(steps for steps, _ in result.timing.blocks) == 20
    assert result.figures["projection_refreshes"] == 3  # one of them before the timed steps
    endless = step(optimizer=GALORE | {"update_proj_gap": 10**6})
    assert any("not the long-run one" in note for note in endless.notes)


def test_skipped_steps_are_not_timed():
    optimizer = {"target": "support.timed:SlowSGD", "lr": 0.1}
    precision = {"name": "fp16-mixed", "growth_interval": 1}
    with fake_clock():
        result = step(train={"steps": 30}, optimizer=optimizer, precision=precision)
    assert result.figures["skipped_steps"] > 0
    assert result.timing.step_seconds == pytest.approx(0.25)


@pytest.mark.parametrize(
    "optimizer", ["prodigy-fused", "dadapt-adamw", "schedulefree-adamw", "adamw-8bit", "muon"]
)
def test_real_gradients_let_the_evidence_hold(optimizer):
    result = step(GPT | {"depth": 1}, optimizer=optimizer)
    assert result.evidence
    assert result.figures["bandwidth_share"] > 0


def test_evidence_still_decides():
    result = trial(timed(width=8), None, "optimizer-step", optimizer="adamw-8bit")
    assert (result.status, "state in 8 bits" in result.reason) == ("inactive", True)


def test_a_run_that_blows_up_has_diverged():
    result = trial(timed(), None, "optimizer-step", optimizer={"name": "sgd", "lr": 1e12})
    assert result.status == "diverged"


@pytest.mark.parametrize(
    ("axis", "value"),
    [
        ("compile", "inductor"),
        ("update", "in-backward"),
        ("checkpointing", "recompute"),
        ("parallel", "fsdp2"),
        ("precision", "bf16-mixed"),
        ("precision", "fp8-ao"),
        ("layers", "bitnet"),
    ],
)
def test_what_the_step_does_not_see_is_refused(axis, value):
    found = verdict(net(), measure="optimizer-step", **{axis: value})
    assert found.status == "invalid"
    assert value in found.reason
    assert "measure: optimizer-step" in found.reason


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["adamw-fused", "compact-adamw"])
def test_a_large_step_on_cuda_stays_below_the_copy_s_speed(optimizer):
    result = step(timed(width=8192), optimizer=optimizer, device="cuda")
    assert 0.05 < result.figures["bandwidth_share"] < 1.2
