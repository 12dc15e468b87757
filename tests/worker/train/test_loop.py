import math
from itertools import islice

import pytest
import schedulefree
import torch
from support import toys
from support.toys import toy
from support.trials import trial

from optlab.worker.train.batches import sample_order

CONSTANT = {"schedule": "constant"}


def batches(workload, steps, size=4, seed=0):
    order = sample_order(len(workload.train), seed)
    return [workload.train[list(islice(order, size))] for _ in range(steps)]


def by_decay(model):
    params = list(model.parameters())
    vectors = [param for param in params if param.ndim < 2]
    return [{"params": [p for p in params if p.ndim == 2]}, {"params": vectors, "weight_decay": 0}]


def validation_loss(workload):
    workload.model.eval()
    with torch.no_grad():
        return toys.squared_error(workload.model, workload.val.tensors).item()


@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed"])
def test_the_curve_is_that_of_a_hand_written_loop(precision):
    schedule = {"name": "cosine", "warmup": 3, "min_ratio": 0.1}
    result = trial(
        toy("regression", dropout=0.3, batch_norm=True),
        {"steps": 20, "clip": 0.5, "schedule": schedule, "eval_every": 3},
        optimizer={"name": "adamw", "lr": 0.01, "weight_decay": 0.5},
        precision=precision,
        seed=5,
    )
    torch.manual_seed(5)
    workload = toys.regression(dropout=0.3, batch_norm=True)
    optimizer = torch.optim.AdamW(by_decay(workload.model), weight_decay=0.5)
    losses, norms, rates = [], [], []
    for step, batch in enumerate(batches(workload, 20, seed=5)):
        cosine = 0.1 + 0.9 * ((1 + math.cos(math.pi * ((step - 3) / 17))) / 2)
        rates.append(0.01 * ((step + 1) / 3 if step < 3 else cosine))
        for group in optimizer.param_groups:
            group["lr"] = rates[-1]
        with torch.autocast("cpu", torch.bfloat16, enabled=precision != "fp32"):
            loss = toys.squared_error(workload.model, batch)
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(workload.model.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    assert result.status == "ok"
    assert result.losses == losses
    assert result.curves["grad_norm"].values == norms
    assert result.curves["lr"].values == rates
    assert result.curves["val_loss"].steps == [0, 3, 6, 9, 12, 15, 18, 20]
    tolerance = 1e-6 if precision == "fp32" else 0.02
    assert result.val_loss == pytest.approx(validation_loss(workload), rel=tolerance)


def test_seeds_differ_and_cells_share_their_start():
    adamw, sgd, other = trial(), trial(optimizer="sgd"), trial(seed=1)
    assert adamw.losses[0] == sgd.losses[0] != other.losses[0]


def test_accumulation_equals_one_large_batch():
    whole = trial(toy("regression"), {"batch_size": 8}, optimizer="sgd")
    parts = trial(toy("regression"), {"batch_size": 2, "accumulation": 4}, optimizer="sgd")
    assert parts.losses == pytest.approx(whole.losses, rel=1e-5)
    assert parts.timing.samples_per_step == 8


def test_micro_batches_are_weighted_by_their_counted_tokens():
    joint = trial(toy("padded"), {"batch_size": 2}, optimizer="sgd")
    apart = trial(toy("padded"), {"batch_size": 1, "accumulation": 2}, optimizer="sgd")
    assert apart.losses == pytest.approx(joint.losses, rel=1e-5)
    assert apart.val_loss == pytest.approx(joint.val_loss, rel=1e-5)
    assert apart.timing.tokens_per_step == 32


def test_the_schedule_waits_for_skipped_steps():
    train = {"steps": 10, "schedule": {"name": "linear", "warmup": 0}}
    precision = {"name": "fp16-mixed", "init_scale": 64}
    result = trial(toy("overflowing", steps=[1, 2, 5]), train, precision=precision)
    assert (result.status, result.figures["skipped_steps"]) == ("ok", 3)
    updates_before = [0, 0, 0, 1, 2, 2, 3, 4, 5, 6]
    assert result.curves["lr"].values == pytest.approx(
        [1e-3 * (1 - n / 10) for n in updates_before]
    )
    assert result.curves["loss_scale"].values[-1] == 8


def test_skipped_steps_leave_the_weights_alone():
    result = trial(toy("overflowing", steps=[1, 2, 3]), {"steps": 3}, precision="fp16-mixed")
    assert result.status == "inactive"
    assert len(set(result.curves["val_loss"].values)) == 1


def test_endless_overflow_is_divergence():
    result = trial(toy("overflowing", steps=list(range(99))), {"steps": 70}, precision="fp16-mixed")
    assert result.status == "diverged"
    assert "50 steps in a row" in result.reason


@pytest.mark.parametrize("clip", [0, 0.1])
def test_gradients_are_unscaled_before_they_are_clipped_or_logged(clip):
    def run(precision):
        return trial(toy("regression"), {"clip": clip}, optimizer="sgd", precision=precision)

    exact = run("fp32")
    for scale in (1, 1024):
        scaled = run({"name": "fp16-mixed", "init_scale": scale})
        assert scaled.losses == pytest.approx(exact.losses, rel=0.02, abs=2e-3)
        assert scaled.curves["grad_norm"].values == pytest.approx(
            exact.curves["grad_norm"].values, rel=0.02
        )


def test_the_stall_of_pure_bf16_is_visible():
    def run(precision):
        optimizer = {"name": "adamw", "weight_decay": 0}
        return trial(
            toy("ones", power=1),
            {"steps": 100, **CONSTANT},
            optimizer=optimizer,
            precision=precision,
        )

    assert run("fp32").val_loss / 16 == pytest.approx(0.9, abs=1e-4)
    stalled = run("bf16-true")
    assert (stalled.status, stalled.val_loss / 16) == ("inactive", 1.0)
    assert stalled.figures["lost_update_share"] == 1.0


@pytest.mark.parametrize("name", ["prodigy", "dadapt-adam"])
def test_the_history_holds_d_and_its_product_with_lr(name):
    curves = trial(toy("regression"), {"steps": 30}, optimizer=name).curves
    d, lr = curves["d"].values, curves["lr"].values
    assert len(d) == 30
    assert d[-1] > 10 * d[0]
    assert curves["d_lr"].values == [a * b for a, b in zip(d, lr, strict=True)]


def test_a_stuck_d_is_flagged():
    def run(precision):
        return trial(
            toy("ones", power=2),
            {"steps": 100, **CONSTANT},
            optimizer="prodigy",
            precision=precision,
        )

    assert run("fp32").curves["d"].values[-1] == pytest.approx(0.42, abs=0.01)
    assert "expected d to grow" in run("bf16-true").reason


@pytest.mark.parametrize("batch_norm", [False, True])
def test_schedule_free_is_evaluated_at_its_averaged_weights(batch_norm):
    optimizer = {"name": "schedulefree-adamw", "lr": 0.02, "weight_decay": 0}
    train = {"steps": 20, "eval_every": 5, "schedule": {"warmup": 4}}
    result = trial(toy("regression", batch_norm=batch_norm), train, optimizer=optimizer)

    torch.manual_seed(0)
    workload = toys.regression(batch_norm=batch_norm)
    original = schedulefree.AdamWScheduleFree(workload.model.parameters(), lr=0.02, warmup_steps=4)
    original.train()
    losses = []
    for batch in batches(workload, 20):
        loss = toys.squared_error(workload.model, batch)
        loss.backward()
        original.step()
        original.zero_grad()
        losses.append(loss.item())
    at_training_point = validation_loss(workload)
    original.eval()
    torch.optim.swa_utils.update_bn(batches(workload, 50), workload.model)

    assert result.losses == losses
    assert result.val_loss == pytest.approx(validation_loss(workload), rel=1e-5)
    assert result.val_loss != pytest.approx(at_training_point, rel=1e-3)


def test_a_sleeping_workload_is_reported_at_its_speed():
    """Neither the slow first step nor the slow evaluations may show."""
    workload = toy("sleeping", seconds=0.05, slow_first=20, slow_evaluation=5)
    timing = trial(workload, {"steps": 15, "eval_every": 8, "eval_batch_size": 10}).timing
    assert 0.05 <= timing.step_seconds < 0.07
    assert timing.untimed_seconds > 1.0
    assert timing.shares["forward"] > 0.75
    assert sum(timing.shares.values()) == pytest.approx(1)


@pytest.mark.parametrize(("steps", "timed"), [(1, 0), (2, 0), (3, 1), (6, 1), (9, 4)])
def test_short_runs_report_what_they_can(steps, timed):
    result = trial(toy("regression"), {"steps": steps})
    assert (result.status, len(result.losses)) == ("ok", steps)
    assert sum(count for count, _ in result.timing.blocks) == timed
    assert (result.timing.step_seconds is None) == (timed == 0)


def test_a_finite_blow_up_is_divergence():
    result = trial(toy("regression"), {"steps": 4, **CONSTANT}, optimizer={"name": "sgd", "lr": 5})
    assert result.status == "diverged"
    assert "rose from" in result.reason


def test_streamed_datasets_and_mapping_batches_train():
    result = trial(toy("streamed"), precision="bf16-true")
    assert result.status == "ok"
    assert result.val_loss < result.curves["val_loss"].values[0]


def test_loader_workers_do_not_change_the_curve():
    plain, loaded = (trial(toy("regression", dropout=0.2), {"workers": n}) for n in (0, 2))
    assert loaded.losses == plain.losses


@pytest.mark.parametrize(
    ("how", "precision", "status", "words"),
    [
        ("own-autocast", "fp32", "inactive", "expected matmuls in float32; saw 100% bfloat16"),
        ("no-autocast", "bf16-mixed", "inactive", "expected matmuls in bfloat16; saw 100% float32"),
        ("vector", "fp32", "invalid", "must be one number"),
        ("detached", "fp32", "invalid", "does not depend on any trainable weight"),
    ],
)
def test_a_workload_that_defeats_its_label_is_not_ok(how, precision, status, words):
    result = trial(toy("mislabelled", how=how), precision=precision)
    assert result.status == status
    assert words in result.reason


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16-mixed", "fp16-mixed", "bf16-true"])
def test_precisions_on_cuda_follow_the_cpu(precision):
    result = trial(precision=precision, device="cuda")
    assert result.status == "ok", result.reason
    assert result.val_loss == pytest.approx(trial().val_loss, rel=0.05)
    assert set(result.timing.shares) == {"data", "forward", "backward", "optimizer"}
    memory = result.memory
    assert memory.peak_bytes > memory.weight_bytes + memory.state_bytes + memory.activation_bytes


@pytest.mark.parametrize("warmup", [3, 4])
def test_a_warm_up_that_outlasts_the_run_is_noted(warmup):
    notes = trial(toy("regression"), {"steps": 3, "schedule": {"warmup": warmup}}).notes
    assert any("never reaches its peak" in note for note in notes) == (warmup > 3)
