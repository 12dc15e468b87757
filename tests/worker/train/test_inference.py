import pytest
import torch
from support import timed as timed_module
from support.compiling import net
from support.timed import fake_clock, timed
from support.trials import GPT, cell, trial, verdict

from optlab import catalog
from optlab.worker.train.batches import training_batches

LAYERS = {"name": "gpt", "size": "tiny", "depth": 1}


def infer(workload=GPT, train=None, **axes):
    result = trial(workload, train, "inference", **axes)
    assert result.status == "ok", result.reason
    return result


def test_latencies_are_those_of_the_passes_alone():
    with fake_clock():
        result = infer(timed(slow_every=20), {"steps": 200})
    figures, timing = result.figures, result.timing
    latencies = [figures[f"latency_p{percent}_seconds"] for percent in (50, 90, 99)]
    assert latencies == pytest.approx([1, 1, 9])
    assert timing.step_seconds == pytest.approx((19 + 9) / 20)
    assert sum(steps for steps, _ in timing.blocks) == 200
    assert (timing.samples_per_step, timing.tokens_per_step) == (4, 12)
    assert (result.val_loss, result.lr, result.losses) == (None, None, [])


def test_memory_is_the_weights_and_one_output():
    memory = infer(timed(width=64), {"batch_size": 8}).memory
    assert (memory.parameters, memory.weight_bytes) == (64 * 64, 4 * 64 * 64)
    assert (memory.grad_bytes, memory.state_bytes) == (None, None)
    # The input, the output, and the workload's scaled copy of it.
    assert memory.peak_bytes - memory.weight_bytes == pytest.approx(3 * 4 * 8 * 64, abs=64)


def test_the_error_is_against_the_untouched_fp32_model():
    torch.manual_seed(0)
    workload = timed_module.workload()
    x = next(training_batches(workload, cell(timed()).train, 0)).data
    weight = workload.model[0].weight.detach()
    exact, rounded = x.double() @ weight.double().T, x.bfloat16() @ weight.bfloat16().T
    expected = ((rounded - exact).norm() / exact.norm()).item()
    found = infer(timed(), precision="bf16-true").figures["output_error"]
    assert found == pytest.approx(expected, rel=0.01)
    assert infer(timed()).figures["output_error"] == 0


@pytest.mark.parametrize("precision", catalog.techniques("precision"))
def test_every_precision_runs_or_is_unavailable(precision):
    status = verdict(LAYERS, measure="inference", precision=precision).status
    assert status != "invalid"
    if status == "runnable":
        error = infer(LAYERS, {"steps": 2}, precision=precision).figures["output_error"]
        assert error == 0 if precision == "fp32" else 0 < error < 0.1


def test_fewer_bits_give_more_error_and_fewer_bytes():
    plain, int8, nf4 = (infer(LAYERS, {"steps": 2}, layers=x) for x in ("plain", "int8", "nf4"))
    assert 0 < int8.figures["output_error"] < nf4.figures["output_error"]
    assert plain.memory.weight_bytes > int8.memory.weight_bytes > nf4.memory.weight_bytes


@pytest.mark.parametrize("layers", ["bitnet", "qat-int8"])
def test_simulated_quantization_changes_the_output(layers):
    assert infer(LAYERS, {"steps": 2}, layers=layers).figures["output_error"] > 1e-4


def test_dropout_is_off_and_a_new_adapter_changes_nothing():
    pytest.importorskip("peft")
    result = infer(LAYERS | {"dropout": 0.5}, {"steps": 2}, adapter="lora")
    assert result.figures["output_error"] == 0


def test_without_predict_the_loss_is_timed_and_unused_settings_are_noted():
    notes = " ".join(infer(net(predicts=False), {"clip": 1.0}).notes)
    assert "no predict" in notes
    assert "train.clip" in notes


def test_an_output_that_overflows_has_diverged():
    result = trial(timed(output="large"), None, "inference", precision="fp16-master")
    assert (result.status, "infinity" in result.reason) == ("diverged", True)


def test_predict_must_return_a_tensor():
    result = trial(timed(output="tuple"), None, "inference")
    assert (result.status, "not tuple" in result.reason) == ("invalid", True)


@pytest.mark.parametrize(
    ("axis", "value", "cause"),
    [
        ("optimizer", "sgd", "builds no optimizer"),
        ("optimizer", {"name": "adamw", "lr": 0.5}, "builds no optimizer"),
        ("update", "in-backward", "makes no update"),
        ("parallel", "ddp", "one process"),
        ("checkpointing", "recompute", "only acts in training"),
        ("layers", "bnb-embedding", "only acts in training"),
    ],
)
def test_what_only_acts_in_training_is_refused(axis, value, cause):
    found = verdict(net(), measure="inference", **{axis: value})
    assert (found.status, cause in found.reason) == ("invalid", True)


def test_a_lone_cell_is_not_named_after_an_optimizer():
    assert cell(net(), measure="inference").label == "eager"


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["tf32", "bf16-mixed", "fp16-mixed", "bf16-true"])
def test_precisions_on_cuda(precision):
    result = infer(precision=precision, device="cuda")
    assert 0 < result.figures["output_error"] < 0.05
    assert result.memory.peak_bytes > result.memory.weight_bytes
