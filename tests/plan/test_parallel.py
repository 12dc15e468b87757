"""What the planner says of the parallel axis."""

import dataclasses

import pytest
from support.trials import cell, host, verdict

from optlab.catalog.host import Host
from optlab.errors import InputError
from optlab.plan.rules import conflicts_of, judge

FLAT = {"name": "bf16-master", "flatten": True}


def zero(stage=None, **options):
    return {"name": "deepspeed", "stage": stage, **options}


@pytest.mark.parametrize(
    ("way", "axes", "words"),
    [
        *((way, {"update": "in-backward"}, "averaged it") for way in ("ddp", "fsdp2", zero(0))),
        ("fsdp2", {"precision": FLAT}, "Leave flatten out"),
        ("fsdp2", {"optimizer": "adamw-8bit"}, "DTensors"),
        ("fsdp2", {"optimizer": "muon"}, "whole matrices"),
        ("fsdp2", {"optimizer": "q-galore"}, "whole matrices"),
        ("fsdp2", {"optimizer": "prodigy"}, "prodigy does not sum over the shards"),
        ("fsdp2", {"layers": "nf4", "adapter": "lora"}, "quantization scales"),
        (zero(3), {"layers": "int8", "adapter": "lora"}, "quantization scales"),
        (zero(1), {"optimizer": "galore-adamw"}, "whole matrices"),
        (zero(2), {"optimizer": "prodigy-fused"}, "a step size for each"),
        (zero(2), {"optimizer": "schedulefree-adamw"}, "never reach evaluation"),
        (zero(0), {"optimizer": "schedulefree-adamw", "precision": "bf16-master"}, "never reach"),
        (zero(0), {"precision": "bf16-true"}, "Use bf16-master"),
        (zero(0), {"precision": "fp16-mixed"}, "Use fp16-master"),
        (zero(0), {"precision": "fp16-lean"}, "Use fp16-master"),
        (zero(0), {"precision": FLAT}, "Leave flatten out"),
        ("ddp", {"measure": "inference"}, "one process"),
        ("ddp", {"measure": "optimizer-step"}, "one process"),
    ],
)
def test_what_would_be_silently_wrong_is_invalid(way, axes, words):
    found = verdict(parallel=way, **axes)
    assert found.status == "invalid"
    assert words in found.reason


@pytest.mark.parametrize(
    ("way", "optimizer"),
    [("fsdp2", "prodigy-fused"), ("ddp", "prodigy"), ("ddp", "muon"), (zero(0), "galore-adamw")],
)
def test_their_sound_neighbours_run(way, optimizer):
    assert verdict(parallel=way, optimizer=optimizer).status == "runnable"


def test_each_rank_needs_a_gpu_of_its_own():
    gpus = dataclasses.replace(host(), device="cuda", device_count=2)
    assert judge(cell(parallel="ddp"), gpus).status == "runnable"
    found = judge(cell(parallel={"name": "ddp", "ranks": 4}), gpus)
    assert found.status == "unavailable"
    assert "each of its 4 ranks, and this machine has 2" in found.reason


@pytest.mark.parametrize(
    ("way", "words"),
    [
        (zero(2, offload="parameters"), "needs stage 3"),
        (zero(0, offload="optimizer"), "needs stage 1"),
        (zero(4), "must be one of 0, 1, 2, 3"),
        (zero(scheduler={"type": "Cosine"}), "scheduler.type must be one of"),
        (zero(scheduler={"type": "WarmupLR", "warmup_num_steps": 3}), "mapping of params"),
        ({"name": "ddp", "ranks": 0}, "at least 1"),
    ],
)
def test_options_that_would_do_nothing_are_errors(way, words):
    with pytest.raises(InputError, match=words):
        cell(parallel=way)


def test_a_users_config_sets_the_options_that_the_planner_reads(tmp_path):
    path = tmp_path / "ds.json"
    path.write_text('{"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}}')
    options = cell(parallel=zero(ds_config=str(path))).choices["parallel"].options
    assert (options["stage"], options["offload"]) == (3, "parameters")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"zero_optimization": {"stage": 3}}', "stage is 1 here, but 3 in"),
        ('{"zero_optimization": {"stage": "high"}}', r"ds\.json:1: zero_optimization\.stage"),
        ('{"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}', "cpu or none"),
        ('{"compression_training": {}}', "qat-int8"),
        ('{"fp16": true}', "fp16 must be a JSON object"),
        ("[]", "must hold a JSON object"),
        ('{\n"a": }', r"ds\.json:2: is not JSON"),
    ],
)
def test_a_bad_config_names_its_file_and_key(tmp_path, text, words):
    (path := tmp_path / "ds.json").write_text(text)
    with pytest.raises(InputError, match=words):
        cell(parallel=zero(1, ds_config=str(path)))


@pytest.mark.parametrize(("native", "status"), [((), "unavailable"), (("float16",), "runnable")])
def test_deepspeed_takes_fp16_only_on_a_cpu_that_has_it(native, status):
    machine = Host("cpu", native_dtypes=native, packages={"deepspeed": "0.19"})
    assert judge(cell(parallel=zero(0), precision="fp16-master"), machine).status == status


@pytest.mark.parametrize(
    ("scheduler", "group", "refused"),
    [
        ({"type": "LRRangeTest"}, {"lr_scale": 4}, True),
        ({"type": "WarmupLR", "params": {"warmup_max_lr": 0.1}}, {"lr": 0.5}, True),
        ({"type": "WarmupLR"}, {"lr_scale": 4}, False),
        ({"type": "LRRangeTest"}, {"weight_decay": 0.5}, False),
    ],
)
def test_a_scheduler_may_not_overwrite_a_groups_lr(scheduler, group, refused):
    optimizer = {"name": "adamw", "param_groups": {"head": group}}
    made = cell(parallel=zero(0, scheduler=scheduler), optimizer=optimizer)
    assert ("would overwrite" in " ".join(conflicts_of(made))) == refused


def test_a_schedule_free_optimizer_takes_no_scheduler():
    made = cell(parallel=zero(0, scheduler={"type": "WarmupLR"}), optimizer="schedulefree-adamw")
    assert "takes no scheduler" in " ".join(conflicts_of(made))
