"""DDP, FSDP2 and DeepSpeed on two gloo ranks, against one process."""

import json
import math
from itertools import takewhile

import pytest
import torch
from support.ranked import run_ranked
from support.toys import toy
from support.trials import cell, host, trial

from optlab import catalog
from optlab.catalog.traits import Trait
from optlab.plan.rules import judge

GPT = {"name": "gpt", "size": "tiny", "context": 8}
TOY = toy("regression")
SHORT = {"steps": 6, "eval_samples": 4, "eval_every": 0}
# Adam hardly notices a wrong factor in the gradients, and SGD does.
SGD = {"name": "sgd", "lr": 0.05, "momentum": 0.9}
CLIPPED = SHORT | {"accumulation": 2, "clip": 0.5}


def zero(stage, **options):
    return {"name": "deepspeed", "stage": stage, **options}


def own(name, **options):
    return {"target": f"support.rank_faults:{name}", **options}


WAYS = {"ddp": "ddp", "fsdp2": "fsdp2", **{f"zero{stage}": zero(stage) for stage in range(4)}}
CHUNKED = ("ddp", "fsdp2", "zero2")
FUSED = ("prodigy-fused", "dadapt-adamw-fused", "compact-adamw")
FAULTS = {
    "never_averaging": ({"parallel": "ddp"}, "the same weights on all ranks"),
    "other_weights_on_rank_1": ({"parallel": "ddp"}, "On rank 1, fp32: expected fp32"),
    "never_sharding": ({"parallel": "fsdp2"}, "weights sharded over 2 ranks; saw 100%"),
    "sharding_the_root_alone": ({"parallel": "fsdp2", "workload": GPT}, "by itself; saw 0 of 2"),
    "local_sums": ({"parallel": "fsdp2", "optimizer": "prodigy-fused"}, "one d on all ranks"),
    "at_stage_0": ({"parallel": zero(1)}, "tensors sharded over 2 ranks; saw 100%"),
    "at_stage_2": ({"parallel": zero(3)}, "weights sharded over 2 ranks; saw 100%"),
    "never_offloading": ({"parallel": zero(2, offload="optimizer")}, "offload_optimizer to host"),
    "straying_on_rank_1": ({"parallel": zero(0)}, "the same weights on all ranks; saw 1 of"),
    "a_rank_short": ({"parallel": {"name": "ddp", "ranks": 3}}, "expected 3 ranks; saw 2"),
    "eager_once_sharded": ({"parallel": "fsdp2", "compile": "aot-eager"}, "sharded model; saw 0"),
}
RESUMED = {
    "ddp": {"parallel": "ddp"},
    "fsdp2": {"parallel": "fsdp2"},
    "fsdp2-prodigy": {"parallel": "fsdp2", "optimizer": "prodigy-fused"},
    "fsdp2-compact": {
        "parallel": "fsdp2",
        "optimizer": "compact-adamw",
        "precision": "bf16-master",
    },
    "zero0": {"parallel": zero(0), "precision": "bf16-master"},
    "zero2": {"parallel": zero(2, scheduler={"type": "WarmupDecayLR"}), "precision": "bf16-master"},
    "zero3": {"parallel": zero(3)},
}
FP16 = {"name": "fp16-master", "init_scale": 2**18, "scale_window": 100}
FP16_TRAIN, FP16_STAGES = SHORT | {"steps": 16, "untimed_steps": 2}, (0, 2, 3)
SCALED = {
    "fp16-mixed": {"name": "fp16-mixed", "init_scale": 8},
    "fp16-master": {"name": "fp16-master", "init_scale": 8},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ran(folder):
    """Every trial of this file, in one pair of processes."""
    theirs = {
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": 1, "allgather_partitions": True},
        "optimizer": {"type": "Lamb"},
        "steps_per_print": 77,
    }
    (folder / "ds.json").write_text(json.dumps(theirs), encoding="utf-16")
    (folder / "bf16.json").write_text('{"bf16": {"enabled": true}}')
    (folder / "typo.json").write_text('{"zero_optimization": {"stgae": 1}}')
    cases = {}
    for name, way in WAYS.items():
        cases[name] = cell(GPT, SHORT, parallel=way)
        cases[name, "sgd"] = cell(TOY, CLIPPED | {"clip": 0}, parallel=way, optimizer=SGD)
        cases[name, "clip"] = cell(TOY, CLIPPED, parallel=way, optimizer=SGD)
    for name in CHUNKED:
        cases[name, "chunked"] = cell(GPT, SHORT, parallel=WAYS[name], cross_entropy="chunked")
    for name in FUSED:
        for way in ("ddp", "fsdp2"):
            cases[way, name] = cell(TOY, SHORT | {"steps": 12}, parallel=way, optimizer=name)
    for way in ("ddp", "fsdp2"):
        cases[way, "muon"] = cell(GPT, SHORT, parallel=way, optimizer="compact-muon")
    for name, (axes, _) in FAULTS.items():
        made = cell(**{"workload": TOY, "train": SHORT | {"steps": 12}} | axes)
        cases[name] = {"cell": made, "patch": name}
    for name, axes in RESUMED.items():
        made = cell(toy("regression", dropout=0.2), SHORT | {"keep_checkpoint": True}, **axes)
        broken = {"cell": made, "folder": str(folder / name)}
        cases[name, "unbroken"] = made
        cases[name, "stopped"] = broken | {"patch": "stopping_rank_1"}
        cases[name, "resumed"] = broken
    for name, precision in SCALED.items():
        made = cell(TOY, SHORT, parallel="fsdp2", precision=precision)
        cases[name] = {"cell": made, "patch": "overflow_in_a_shard_of_rank_1"}
    for stage in FP16_STAGES:
        made = cell(TOY, FP16_TRAIN, parallel=zero(stage), precision=FP16, optimizer=SGD)
        broken = {"cell": made, "folder": str(folder / f"fp16-{stage}"), "patch": "cpu_with_fp16"}
        cases["fp16", stage] = {"cell": made, "patch": "cpu_with_fp16"}
        cases["fp16", stage, "stopped"] = broken | {"patch": "stopping_in_fp16"}
        cases["fp16", stage, "resumed"] = broken
    for file in ("ds", "bf16", "typo"):
        way = {"name": "deepspeed", "ds_config": str(folder / f"{file}.json")}
        cases[file, "file"] = cell(TOY, SHORT, parallel=way)
    warmup = {"type": "WarmupLR", "params": {"warmup_num_steps": 4, "warmup_type": "linear"}}
    decayed = {"name": "adamw", "lr": 0.01, "weight_decay": 10}
    cases |= {
        "draws": cell(own("drawing", folder=str(folder)), SHORT, parallel="ddp"),
        "unused": cell(own("with_unused_layer"), SHORT, parallel="ddp"),
        "found": cell(
            own("with_unused_layer"), SHORT, parallel={"name": "ddp", "find_unused_parameters": 1}
        ),
        "warmup": cell(TOY, SHORT, parallel=zero(1, scheduler=warmup), optimizer=SGD),
        "offload": cell(TOY, CLIPPED, parallel=zero(3, offload="both"), optimizer=SGD),
        "bf16": cell(TOY, SHORT, parallel=zero(0), precision="bf16-master", optimizer=decayed),
        "adagrad": cell(TOY, SHORT, parallel=zero(2), optimizer="adagrad"),
        "mixed": cell(TOY, SHORT, parallel=zero(2), precision="bf16-mixed"),
    }
    return run_ranked(cases)


def alone(workload, train, **axes):
    return trial(workload, train | {"batch_size": 8}, **axes)


@pytest.fixture(scope="module")
def single():
    return alone(GPT, SHORT)


def assert_follows(result, reference, tolerance=1e-5):
    assert result.status == "ok", result.reason
    assert result.losses == pytest.approx(reference.losses, abs=tolerance)
    assert result.val_loss == pytest.approx(reference.val_loss, abs=tolerance)


@pytest.mark.parametrize("way", WAYS)
def test_two_ranks_follow_one_process_at_the_same_global_batch(ran, single, way):
    assert_follows(ran[way], single)
    assert ran[way].figures["ranks"] == 2
    assert ran[way].timing.samples_per_step == single.timing.samples_per_step
    assert ran[way].memory.parameters == single.memory.parameters


@pytest.mark.parametrize("way", CHUNKED)
def test_chunked_cross_entropy_follows_one_process(ran, single, way):
    assert_follows(ran[way, "chunked"], single)


@pytest.mark.parametrize("way", WAYS)
def test_accumulation_and_clipping_follow_one_process(ran, way):
    assert_follows(ran[way, "sgd"], alone(TOY, CLIPPED | {"clip": 0}, optimizer=SGD))
    assert_follows(ran[way, "clip"], alone(TOY, CLIPPED, optimizer=SGD))
    assert ran[way, "sgd"].losses != ran[way, "clip"].losses


@pytest.mark.parametrize("way", ["ddp", "fsdp2"])
def test_compact_muon_follows_one_process_and_shares_its_work(ran, way):
    assert_follows(ran[way, "muon"], alone(GPT, SHORT, optimizer="compact-muon"), 5e-3)
    assert "orthogonalisation shared by 2 ranks" in [x.claim for x in ran[way, "muon"].evidence]


def test_offloading_changes_no_loss(ran):
    assert_follows(ran["offload"], ran["zero3", "clip"])


@pytest.mark.parametrize(
    ("way", "weights", "masters", "moments"),
    [
        ("ddp", 4, 0, 8),
        ("fsdp2", 2, 0, 4),
        ("zero0", 4, 0, 8),
        ("zero1", 4, 2, 4),
        ("zero2", 4, 2, 4),
        ("zero3", 2, 0, 4),
    ],
)
def test_bytes_for_each_parameter_on_the_largest_rank(ran, way, weights, masters, moments):
    memory = ran[way].memory
    assert memory.weight_bytes == pytest.approx(weights * memory.parameters, rel=0.02)
    assert memory.state_bytes == pytest.approx((masters + moments) * memory.parameters, rel=0.02)
    assert ran[way].figures.get("master_bytes", 0) == pytest.approx(
        masters * memory.parameters, rel=0.02
    )
    assert set(memory.state_bytes_by_dtype) == {"float32"}
    assert memory.peak_bytes > memory.weight_bytes + memory.state_bytes + memory.grad_bytes


def test_gradients_are_sharded_where_the_stage_says(ran, single):
    share = {way: ran[way].memory.grad_bytes / single.memory.grad_bytes for way in WAYS}
    assert share["ddp"] == share["zero0"] == share["zero1"] == 1
    assert max(share["fsdp2"], share["zero3"]) < 0.51
    # Beside its half, it holds the bucket and the gradient on its way there: 16% each here.
    assert 0.5 < share["zero2"] < 0.95


def test_the_peak_of_ddp_counts_its_buckets(ran):
    ddp, plain = ran["ddp"].memory, trial(GPT, SHORT).memory
    for way in ("ddp", "zero0", "zero1", "zero2"):
        assert ran[way].memory.activation_bytes == pytest.approx(plain.activation_bytes, rel=0.01)
    assert ddp.peak_bytes - plain.peak_bytes == pytest.approx(plain.grad_bytes, rel=0.05)


@pytest.mark.parametrize("way", ["ddp", "fsdp2"])
@pytest.mark.parametrize("name", FUSED)
def test_our_fused_optimizers_follow_one_process(ran, way, name):
    result, reference = ran[way, name], alone(TOY, SHORT | {"steps": 12}, optimizer=name)
    # A shard's 8-bit blocks have other bounds, and so round differently.
    assert_follows(result, reference, 1e-3 if name == "compact-adamw" else 1e-4)
    if name != "compact-adamw":
        assert result.curves["d"].values == pytest.approx(reference.curves["d"].values, rel=0.05)
        assert any(each.claim == "one d on all ranks" for each in result.evidence)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_technique_that_is_switched_off_is_inactive(ran, fault):
    assert ran[fault].status == "inactive"
    assert FAULTS[fault][1] in ran[fault].reason


@pytest.mark.parametrize("name", RESUMED)
def test_resume_matches_uninterrupted_run(ran, folder, name):
    unbroken, stopped, resumed = (ran[name, part] for part in ("unbroken", "stopped", "resumed"))
    assert stopped.status == "crashed"
    assert "with a checkpoint of step" in stopped.reason
    assert 0 < len(stopped.losses) < len(unbroken.losses)
    assert resumed.status == "ok", resumed.reason
    assert resumed.details["resumed_at"] == [len(stopped.losses)]
    assert (resumed.losses, resumed.val_loss) == (unbroken.losses, unbroken.val_loss)


@pytest.mark.parametrize("name", ["fsdp2", "zero3"])
def test_one_process_starts_from_the_weights_that_sharded_ranks_kept(ran, folder, name):
    path = folder / name / ran[name, "resumed"].details["checkpoint"]
    started = trial(toy("regression", dropout=0.2), SHORT | {"init_from": str(path)})
    assert started.curves["val_loss"].values[0] == pytest.approx(ran[name, "resumed"].val_loss)


@pytest.mark.parametrize("name", SCALED)
def test_an_overflow_in_one_ranks_shard_makes_all_skip(ran, name):
    assert ran[name].status == "ok", ran[name].reason
    assert ran[name].figures["skipped_steps"] == 1  # as rank 0 counts them
    assert ran[name].curves["loss_scale"].values[-1] == 4


@pytest.mark.parametrize("stage", FP16_STAGES)
def test_deepspeed_in_fp16_backs_off_learns_and_resumes(ran, stage):
    result, resumed = ran["fp16", stage], ran["fp16", stage, "resumed"]
    assert result.status == "ok", result.reason
    skipped = result.figures["skipped_steps"]
    assert skipped >= 2  # fp16 ends at 2**16
    assert result.curves["loss_scale"].values[-1] == 2 ** (18 - skipped)
    reference = alone(TOY, FP16_TRAIN, precision=FP16, optimizer=SGD)
    learned, expected = (each.curves["val_loss"].values for each in (result, reference))
    assert learned[0] - learned[-1] == pytest.approx(expected[0] - expected[-1], rel=0.5)
    # The stages round in different orders, so sooner or later one overflows alone.
    other = ran["fp16", 2]
    scales = zip(*(each.curves["loss_scale"].values for each in (result, other)), strict=True)
    alike = len(list(takewhile(lambda pair: pair[0] == pair[1], scales)))
    assert alike > skipped + 2
    assert result.losses[:alike] == pytest.approx(other.losses[:alike], abs=0.01)
    assert resumed.details["resumed_at"]
    assert resumed.losses == result.losses


def test_the_adagrad_that_zero_builds_again_is_scheduled_and_counted(ran):
    reference = alone(TOY, SHORT, optimizer="adagrad")
    assert_follows(ran["adagrad"], reference)
    moments = ran["adagrad"].memory.state_bytes - ran["adagrad"].figures["master_bytes"]
    assert moments == pytest.approx(reference.memory.state_bytes / 2, rel=0.02)


def test_ranks_start_alike_and_then_draw_apart(ran, folder):
    first, second = (torch.load(folder / f"rank-{rank}.pt") for rank in range(2))
    assert torch.equal(first["first"], second["first"])
    assert first["draw"] != second["draw"]


def test_ddp_names_a_parameter_that_gets_no_gradient(ran):
    assert ran["unused"].status == "invalid"
    assert "0.spare.weight gets no gradient" in ran["unused"].reason
    assert ran["found"].status == "ok"


def test_deepspeeds_scheduler_sets_the_lr_and_peaks_at_the_optimizers(ran):
    # It starts before step 0 of its own count, so two updates run at its minimum.
    expected = [0, 0, 0.0125, 0.025, 0.0375, 0.05]
    assert ran["warmup"].curves["lr"].values == pytest.approx(expected)
    assert ran["warmup"].lr == 0.05


def test_stage_0_in_bf16_takes_no_hidden_step(ran):
    """That step would shrink the master weights by a tenth."""
    decayed = {"name": "adamw", "lr": 0.01, "weight_decay": 10}
    assert_follows(ran["bf16"], alone(TOY, SHORT, precision="bf16-master", optimizer=decayed), 5e-3)
    assert ran["bf16"].details["deepspeed"]["bf16"] == {"enabled": True}


def test_autocast_stays_on_inside_the_engine(ran):
    full = alone(TOY, SHORT)
    assert_follows(ran["mixed"], full, 0.02)
    assert not math.isclose(ran["mixed"].losses[0], full.losses[0], abs_tol=1e-5)


def test_a_users_config_is_merged_and_stored(ran):
    result = ran["ds", "file"]
    config = result.details["deepspeed"]
    assert result.status == "ok"
    assert (config["steps_per_print"], config["gradient_clipping"]) == (77, 0)
    assert config["zero_optimization"].items() >= {"stage": 1, "allgather_partitions": True}.items()
    assert "optimizer" not in config
    assert any("optimizer in ds.json is not used" in note for note in result.notes)


@pytest.mark.parametrize(("file", "words"), [("bf16", "sets bf16.enabled"), ("typo", "stgae")])
def test_a_config_that_belies_the_cell_or_has_a_typo_is_invalid(ran, file, words):
    assert ran[file, "file"].status == "invalid"
    assert words in ran[file, "file"].reason


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_no_value_of_another_axis_crashes(way):
    """Whatever the planner lets through runs. Three steps are too few for all evidence to hold."""
    others = [{"layers": name, "adapter": "lora"} for name in ("nf4", "int8")] + [
        {axis: name}
        for axis in catalog.AXES
        for name, entry in catalog.techniques(axis).items()
        if axis != "parallel" and name != "inductor" and Trait.COMPILES_ITSELF not in entry.traits
    ]
    cells = {
        str(axes): cell(GPT, SHORT | {"steps": 3}, parallel=WAYS[way], **axes) for axes in others
    }
    runnable = {name: c for name, c in cells.items() if judge(c, host()).status == "runnable"}
    results = run_ranked(runnable)
    assert {name: each.reason for name, each in results.items() if each.status == "crashed"} == {}
    assert sum(each.status == "ok" for each in results.values()) > len(results) / 2


@pytest.mark.gpu
def test_every_way_follows_one_gpu():
    ranks = min(2, torch.cuda.device_count())
    ways = [{"name": "ddp"}, {"name": "fsdp2"}, *map(zero, range(4)), zero(3, offload="both")]
    cells = [cell(GPT, SHORT, device="cuda", parallel=way | {"ranks": ranks}) for way in ways]
    results = run_ranked(dict(enumerate(cells)), ranks, "cuda")
    reference = trial(GPT, SHORT | {"batch_size": 4 * ranks}, device="cuda")
    for result in results.values():
        assert_follows(result, reference, 1e-3)
    assert results[len(ways) - 1].memory.state_bytes == 0
