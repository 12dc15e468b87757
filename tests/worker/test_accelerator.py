"""What goes wrong only on an accelerator, on the simulated device."""

import json
import math
from dataclasses import replace

import pytest
from support import simulated
from support.hungry import SCRATCH_BYTES, hungry
from support.resumable import sitting
from support.te import stand_in
from support.toys import toy
from support.trials import cell, context, host, trial
from torch.optim.optimizer import register_optimizer_step_post_hook

from optlab import catalog
from optlab.analysis.snippet import snippet
from optlab.catalog.axes import Stage, build_order
from optlab.catalog.traits import Trait
from optlab.config.suite import load_suite
from optlab.plan.cells import expand
from optlab.plan.rules import judge
from optlab.worker.train import step_alone
from optlab.worker.train.build import apply, build, make_workload, start

SHORT = {"steps": 5, "eval_samples": 8, "eval_every": 0}
WIDTH, HIDDEN, DEPTH = 128, 256, 6
LLAMA = {"name": "llama", "size": "tiny", "context": 4}
LLAMA |= {"width": WIDTH, "hidden": HIDDEN, "depth": DEPTH}
BLOCKS_BYTES = 4 * DEPTH * (4 * WIDTH**2 + 3 * WIDTH * HIDDEN)
"""Of that model's matrices in fp32."""
PLAIN_SGD = {"name": "sgd", "lr": 1e-3, "momentum": 0}
ONE_SAMPLE = {"steps": 4, "batch_size": 1, "eval_samples": 1, "eval_every": 0}


def ok(seen):
    assert seen.result.status == "ok", seen.result.reason
    return seen.result


def just_above(result):
    return math.ceil(1.01 * result.memory.peak_bytes)


def highest_while_building(axes):
    from support.simulated.memory import allocator

    build(context(LLAMA, ONE_SAMPLE, device="npu", **axes))
    return allocator.highest


def highest_under_recommended_code(axes):
    from support.simulated.memory import allocator

    made, names = cell(LLAMA, ONE_SAMPLE, **axes), {}
    exec(snippet(made), names)
    workload = make_workload(made.workload, seed=0)
    trainer = names["Trainer"](workload.model, workload.loss, device="npu")
    assert {param.device.type for param in trainer.model.parameters()} == {"npu"}
    return allocator.highest


@pytest.mark.parametrize(
    "axes",
    [
        {"layers": "nf4", "adapter": "lora"},
        {"layers": "int8", "adapter": "lora"},
        {"precision": "bf16-mixed", "adapter": {"name": "lora", "cast_frozen": True}},
    ],
    ids=["nf4", "int8", "cast_frozen"],
)
def test_building_takes_at_most_the_shrunk_model_and_its_largest_layer(axes):
    memory = ok(simulated.trial(LLAMA, ONE_SAMPLE, **axes)).memory
    limit = memory.weight_bytes + 4 * WIDTH * HIDDEN
    assert limit < 0.7 * BLOCKS_BYTES
    assert memory.weight_bytes <= memory.build_peak_bytes <= limit
    assert simulated.call(highest_under_recommended_code, axes) <= limit
    if axes.get("layers") != "int8":  # whose own forward pass decodes a layer beside the inputs
        assert simulated.call(highest_while_building, axes) <= limit  # with the dry run


def highest_with_te_layers(axes):
    from support.simulated.memory import allocator

    with stand_in():
        run = start(context(LLAMA, ONE_SAMPLE, device="npu", precision="fp8-te", **axes))
        apply(run, *build_order(last=Stage.ADAPTER))
    assert {param.device.type for param in run.model.parameters()} == {"npu"}
    return max(allocator.highest, run.build_peaks["build_peak_bytes"])


def test_transformer_engines_layers_wait_on_the_host_like_any_others():
    axes = {"adapter": {"name": "lora", "cast_frozen": True}}
    assert simulated.call(highest_with_te_layers, axes) < 0.7 * BLOCKS_BYTES


@pytest.mark.parametrize(
    "axes",
    [
        {"measure": "inference", "layers": "nf4"},
        {"measure": "inference", "precision": "bf16-true"},
        {
            "optimizer": {"name": "q-galore", "rank": 4, "int8_weights": True},
            "update": "in-backward",
        },
    ],
    ids=["inference nf4", "inference bf16", "int8 weights"],
)
def test_a_model_that_fits_only_in_fewer_bits_runs(axes):
    memory = ok(simulated.trial(LLAMA, ONE_SAMPLE, cap=0.8 * BLOCKS_BYTES, **axes)).memory
    assert memory.build_peak_bytes < 0.6 * BLOCKS_BYTES


@pytest.mark.parametrize(
    "axes",
    [
        {"parallel": "fsdp2"},
        pytest.param({"parallel": "fsdp2", "checkpointing": "recompute"}, marks=pytest.mark.slow),
        pytest.param({"parallel": "fsdp2", "compile": "aot-eager"}, marks=pytest.mark.slow),
        {"parallel": {"name": "deepspeed", "stage": 3, "reduce_bucket_size": 4096}},
    ],
    ids=["fsdp2", "fsdp2 recompute", "fsdp2 compiled", "zero 3"],
)
def test_a_model_that_fits_only_when_sharded_starts(axes, tmp_path):
    if axes["parallel"] != "fsdp2":
        if "deepspeed" not in host().packages:
            pytest.skip("needs deepspeed")
        # By default stage 3 would keep all of so small a model gathered.
        limits = ("param_persistence_threshold", "max_live_parameters", "max_reuse_distance")
        zero = {f"stage3_{name}": 0 for name in (*limits, "prefetch_bucket_size")}
        (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
        axes = {"parallel": axes["parallel"] | {"ds_config": str(tmp_path / "ds.json")}}
    deep, lora = LLAMA | {"depth": 2 * DEPTH}, {"name": "lora", "rank": 1, "targets": ["down"]}
    sharded = ok(simulated.trial(deep, ONE_SAMPLE, cap=2 * BLOCKS_BYTES, adapter=lora, **axes))
    whole = trial(deep, ONE_SAMPLE | {"batch_size": 2}, adapter=lora)
    assert sharded.losses == pytest.approx(whole.losses, abs=1e-4)


def test_eager_checks_of_a_compiled_cell_take_fewer_samples():
    settings = hungry("fusable"), SHORT | {"batch_size": 8}
    roomy = ok(simulated.trial(*settings, compile="aot-eager"))
    assert roomy.memory.peak_bytes < SCRATCH_BYTES
    tight = ok(simulated.trial(*settings, compile="aot-eager", cap=3 * SCRATCH_BYTES))
    assert tight.losses == roomy.losses
    assert tight.val_loss == pytest.approx(roomy.val_loss, rel=1e-5)
    assert tight.figures["graphs"] == 1
    assert tight.timing.flops_per_step == roomy.timing.flops_per_step
    assert any("compared on 2 of the batch's 8 samples" in note for note in tight.notes)
    assert any("smaller batches" in note for note in tight.notes)


def test_a_wrong_compiler_is_still_found_on_fewer_samples():
    wrong = {"target": "support.compiling:halves_gradients"}
    settings = hungry("fusable"), SHORT | {"batch_size": 8}
    result = simulated.trial(*settings, compile=wrong, cap=3 * SCRATCH_BYTES).result
    assert result.status == "inactive"
    assert "gradient norm" in result.reason


def test_a_cell_whose_own_step_does_not_fit_is_oom():
    seen = simulated.trial(hungry("fusable"), SHORT | {"batch_size": 8}, cap=3 * SCRATCH_BYTES)
    assert seen.result.status == "oom"


def test_a_loss_that_takes_gradients_keeps_its_activations_in_the_dry_run():
    settings = hungry("gradient_penalty"), SHORT
    assert ok(simulated.trial(*settings)).losses == pytest.approx(trial(*settings).losses)


@pytest.mark.parametrize(
    ("workload", "axes"),
    [
        ("large_buffer", {}),
        ("one_large_matrix", {"precision": "bf16-true", "optimizer": PLAIN_SGD}),
        (
            "one_large_matrix",
            {"precision": {"name": "bf16-master", "flatten": True}, "optimizer": PLAIN_SGD},
        ),
        ("one_large_matrix", {"optimizer": {"name": "schedulefree-sgd", "lr": 1e-3}}),
        ("one_large_matrix", {"optimizer": {"name": "adamw-8bit", "lr": 1e-5}}),
    ],
    ids=["buffers", "checksums", "master weights", "averaged weights", "8-bit state"],
)
def test_checks_and_checkpoints_fit_where_training_does(workload, axes, tmp_path):
    train = SHORT | {"save_every": 2, "keep_checkpoint": True}
    roomy = ok(simulated.trial(hungry(workload), train, **axes))
    on_device = {"workload": hungry(workload), "train": train, "device": "npu", **axes}
    stopped = simulated.call(sitting, tmp_path, 3, cap=just_above(roomy), **on_device)
    assert "checkpoint of step 3" in stopped.reason
    resumed = simulated.call(sitting, tmp_path, cap=just_above(roomy), **on_device)
    assert resumed.status == "ok", resumed.reason
    assert resumed.details["resumed_at"] == [3]
    assert "checkpoint" in resumed.details
    assert resumed.losses == roomy.losses


def test_the_optimizer_step_is_timed_on_a_device_too_small_for_the_copy():
    training = ok(simulated.trial(train=SHORT))
    result = ok(simulated.trial(train=SHORT, measure="optimizer-step", cap=just_above(training)))
    assert result.figures["bytes_per_parameter"] == 8
    assert "bandwidth_share" not in result.figures


def test_state_is_read_only_after_the_timed_updates(monkeypatch):
    """Reading it would pull paged state to the host, and the next update would pull it back."""
    updates, read_after = [], set()
    monkeypatch.setattr(step_alone, "copy_bytes_per_second", lambda device: 1e9)
    monkeypatch.setattr(
        step_alone, "checksum", lambda x: read_after.add(len(updates)) or len(updates)
    )
    with register_optimizer_step_post_hook(lambda *_: updates.append(1)):
        result = trial(toy("regression"), {"steps": 6, "untimed_steps": 3}, "optimizer-step")
    assert sum(steps for steps, _ in result.timing.blocks) == 6
    assert read_after == {9, 10}


@pytest.mark.parametrize(
    "axes",
    [{"precision": name} for name in ("bf16-mixed", "bf16-master", "fp16-lean")]
    + [{"layers": "bitnet"}, {"layers": "qat-int8"}],
    ids=str,
)
def test_techniques_are_seen_to_work_in_the_linear_kernel_of_mps(axes):
    ok(simulated.trial({"name": "mlp", "size": "tiny"}, SHORT, mps=True, **axes))


@pytest.mark.parametrize("steps", [10, pytest.param(80, marks=pytest.mark.slow)])
def test_the_quickstart_is_ok_on_mps(steps):
    mac = replace(host(), device="mps")
    cells = expand(load_suite("quickstart", [f"train.steps={steps}"]), mac)
    assert len(cells) == 4
    for made in cells:
        assert judge(made, mac).status == "runnable"
        ok(simulated.run(made, mps=True))


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, each in catalog.techniques("optimizer").items()
        if Trait.BITSANDBYTES in each.traits
    ],
)
def test_8_bit_updates_are_unavailable_where_bitsandbytes_has_none(name):
    made = cell(optimizer=name)
    for device in ("mps", "npu", "mlu"):
        verdict = judge(made, replace(host(), device=device))
        assert verdict.status == "unavailable"
        assert f"this run is on {device}" in verdict.reason
    assert judge(made, replace(host(), device="cuda")).status == "runnable"


@pytest.mark.parametrize(("optimizer", "waits"), [("adamw-fused", 0), ("adamw", 1)])
def test_fp16_skips_as_on_a_cpu_with_no_wait_but_the_scalers_own(optimizer, waits):
    settings = toy("overflowing", steps=[7, 8, 13]), {"steps": 16, "clip": 1.0, "eval_every": 0}
    axes = {"precision": {"name": "fp16-mixed", "init_scale": 64}, "optimizer": optimizer}
    seen, expected = simulated.trial(*settings, **axes), trial(*settings, **axes)
    result = ok(seen)
    assert seen.timed_waits.total() == waits, seen.timed_waits
    assert result.figures["skipped_steps"] == 3
    assert result.curves["loss_scale"].values == [64] * 6 + [32] + [16] * 5 + [8] * 4
    assert result.curves["lr"].values == pytest.approx(expected.curves["lr"].values)
    assert result.val_loss == pytest.approx(expected.val_loss, rel=1e-4)


@pytest.mark.parametrize(
    ("train", "axes"),
    [({"clip": 0.1, "accumulation": 2}, {}), ({}, {"update": "in-backward"})],
    ids=["clipped", "in backward"],
)
def test_bf16_master_weights_never_wait(train, axes):
    settings = toy("regression"), SHORT | train
    axes = axes | {"precision": "bf16-master", "optimizer": "sgd"}
    seen = simulated.trial(*settings, **axes)
    assert ok(seen).losses == pytest.approx(trial(*settings, **axes).losses, rel=1e-3)
    assert not seen.timed_waits


def test_bf16_master_weights_still_diverge_on_an_infinite_gradient():
    seen = simulated.trial(hungry("infinite_gradient"), SHORT, precision="bf16-master")
    assert seen.result.status == "diverged", seen.result.reason


def test_ranks_sum_their_counts_without_waiting_for_the_device():
    seen = simulated.trial(toy("padded"), SHORT | {"batch_size": 1}, parallel="ddp")
    assert ok(seen).timing.blocks
    assert not seen.timed_waits


def test_a_workloads_tf32_flags_do_not_reach_an_fp32_cell():
    workload = hungry("convolution", tf32_from="setup")
    plain = ok(simulated.trial(workload, SHORT))
    rounded = ok(simulated.trial(workload, SHORT, precision="tf32"))
    assert plain.losses == pytest.approx(trial(workload, SHORT).losses, rel=1e-6)
    assert plain.losses != pytest.approx(rounded.losses, rel=1e-6)


def test_convolutions_in_tf32_make_an_fp32_cell_inactive():
    result = simulated.trial(hungry("convolution", tf32_from="forward"), SHORT).result
    assert result.status == "inactive"
    assert "operands rounded in convolutions" in result.reason
