"""Estimates beside real runs: on this CPU, and on the simulated device under a cap."""

import math

import pytest
from support import simulated
from support.estimates import SHORT, estimated, target
from support.trials import cell, host, trial, verdict

import optlab
from optlab import catalog
from optlab.catalog.traits import Trait
from optlab.launch.estimate import estimate_cells
from optlab.launch.workers import Workers
from optlab.plan.rules import judge

MODELS = {name: {"name": name, "size": "tiny"} for name in ("gpt", "llama", "vit", "resnet", "mlp")}
GPT = MODELS["gpt"]
ROLES = ("weight", "grad", "state", "activation", "temporary")


def precision(name):
    return {"name": name, "init_scale": 1} if name.startswith("fp16") else name


def assert_matches_a_run(workload, train=None, within=0.03, **axes):
    if (found := verdict(workload, SHORT | (train or {}), **axes)).status != "runnable":
        pytest.skip(found.reason)
    result = trial(workload, SHORT | (train or {}), **axes)
    if result.status == "invalid":
        pytest.skip(result.reason)
    found, measured = estimated(workload, train, **axes), result.memory
    assert found.peak_bytes == pytest.approx(measured.peak_bytes, rel=within)
    for key in ("parameters", "weight_bytes", "grad_bytes", "state_bytes", "eval_peak_bytes"):
        wanted = getattr(measured, key)
        assert getattr(found, key) == (wanted and pytest.approx(wanted, rel=within)), key
    highest = max(found.peak_bytes, found.build_peak_bytes, found.eval_peak_bytes or 0)
    assert sum(getattr(found, f"peak_{role}_bytes") for role in ROLES) == highest


@pytest.mark.parametrize(
    ("model", "axes"),
    [
        ("gpt", {}),
        ("gpt", {"optimizer": "prodigy", "train": {"batch_size": 1}}),
        ("gpt", {"optimizer": "adamw-8bit", "train": {"batch_size": 1}}),
        ("gpt", {"optimizer": "compact-adamw", "precision": "bf16-true", "update": "in-backward"}),
        ("gpt", {"precision": precision("fp16-mixed"), "train": {"accumulation": 3, "clip": 1}}),
        ("gpt", {"adapter": "lora", "layers": "nf4", "cross_entropy": "chunked"}),
        ("gpt", {"optimizer": "compact-muon", "train": {"batch_size": 1}}),
        ("gpt", {"measure": "inference"}),
        ("llama", {"precision": "bf16-mixed", "checkpointing": "recompute"}),
        ("vit", {"optimizer": "muon", "precision": "bf16-master"}),
        ("resnet", {"optimizer": "schedulefree-adamw", "train": {"batch_size": 17}}),
        ("mlp", {"optimizer": {"name": "galore-adamw", "update_proj_gap": 2}}),
    ],
    ids=str,
)
def test_a_sample_is_within_three_percent_of_a_run(model, axes):
    assert_matches_a_run(MODELS[model], **axes)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 16])
@pytest.mark.parametrize("optimizer", catalog.techniques("optimizer"))
@pytest.mark.parametrize("model", MODELS)
def test_every_optimizer_is_within_three_percent_of_a_run(model, optimizer, batch_size):
    train = {"batch_size": batch_size + (model == "resnet")}
    compiles = Trait.COMPILES_ITSELF in catalog.find("optimizer", optimizer).traits
    if not compiles or optimizer == "torchao-adamw-8bit":
        assert_matches_a_run(MODELS[model], train, optimizer=optimizer)
    elif verdict(MODELS[model], optimizer=optimizer).status == "runnable":
        measured = trial(MODELS[model], SHORT | train, optimizer=optimizer).memory.peak_bytes
        assert estimated(MODELS[model], train, optimizer=optimizer).peak_bytes >= 0.97 * measured


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", ["none", "recompute"])
@pytest.mark.parametrize("name", catalog.techniques("precision"))
@pytest.mark.parametrize("model", MODELS)
def test_every_precision_is_within_three_percent_of_a_run(model, name, checkpointing):
    assert_matches_a_run(MODELS[model], precision=precision(name), checkpointing=checkpointing)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.parametrize("layers", catalog.techniques("layers"))
def test_every_kind_of_layer_is_within_three_percent_of_a_run(layers, adapter):
    assert_matches_a_run(GPT, layers=layers, adapter=adapter)


@pytest.mark.slow
@pytest.mark.parametrize(
    "axes",
    [
        {},
        {"precision": "bf16-mixed", "checkpointing": "recompute", "optimizer": "compact-adamw"},
        {"adapter": "lora", "layers": "nf4", "cross_entropy": "chunked"},
    ],
    ids=str,
)
def test_distilgpt2_is_within_five_percent_of_a_run(axes):
    workload = {"name": "hf", "model": "distilbert/distilgpt2", "context": 64}
    assert_matches_a_run(workload, {"batch_size": 2, "eval_samples": 2}, 0.05, **axes)


PARALLEL = ["ddp", "fsdp2", *({"name": "zero", "stage": n} for n in range(4))]


@pytest.mark.parametrize(
    "parallel",
    [pytest.param(x, marks=[pytest.mark.slow] * (x != "fsdp2")) for x in PARALLEL],
    ids=str,
)
def test_two_ranks_are_within_one_percent_of_a_run_on_the_simulated_device(parallel):
    # Not AdamW, whose foreach step that device takes, and a trace takes only for CUDA.
    made = cell(GPT | {"width": 128}, SHORT, parallel=parallel, optimizer="sgd")
    if (judged := judge(made, host())).status != "runnable":
        pytest.skip(judged.reason)
    with Workers() as workers:
        [found] = estimate_cells(workers, [made], target("npu"))
    measured = simulated.run(made).result.memory
    for key in ("weight_bytes", "state_bytes", "peak_bytes", "eval_peak_bytes"):
        assert found[key] == pytest.approx(getattr(measured, key), rel=0.01), key


@pytest.mark.slow
@pytest.mark.parametrize("parallel", PARALLEL, ids=str)
def test_two_ranks_are_near_a_run_on_the_cpu(tmp_path, parallel):
    suite = {"workload": GPT | {"width": 128}, "train": SHORT, "matrix": {"parallel": parallel}}
    [found] = optlab.estimate(suite, device="cpu")
    measured = optlab.run(suite, out=tmp_path, progress=False).iloc[0]
    for key in ("weight_bytes", "state_bytes"):
        assert found[key] == pytest.approx(measured[key], rel=0.01), key
    # The log misses a buffer's release whenever one of gloo's threads is the last to drop it.
    most = 1.03 if parallel == "ddp" else 1.2
    # FSDP2 peaks in an all-gather, whose buffer a trace counts at the call, and gloo makes later.
    least = 0.95 if parallel == "fsdp2" else 0.97
    assert least < measured["peak_bytes"] / found["peak_bytes"] < most
    assert "gloo" in found["notes"][-1]


def test_ranks_divide_what_fsdp2_shards_and_ddp_adds_its_buckets():
    deep = GPT | {"depth": 8}
    alone, ddp, fsdp2 = (
        estimated(deep, parallel=way) for way in ("single", "ddp", {"name": "fsdp2", "ranks": 4})
    )
    assert ddp.peak_bytes - alone.peak_bytes == pytest.approx(alone.grad_bytes, rel=0.01)
    assert fsdp2.state_bytes == pytest.approx(alone.state_bytes / 4, rel=0.01)
    # Beyond its shards, it holds the outer layers, one block, and the next one's prefetch.
    gathered = (
        fsdp2.peak_bytes - alone.peak_bytes + (alone.weight_bytes + alone.state_bytes) * 3 / 4
    )
    assert 0 < gathered < alone.weight_bytes / 2


@pytest.mark.parametrize(
    "axes",
    [
        {},
        pytest.param({"checkpointing": "recompute", "optimizer": "sgd"}, marks=pytest.mark.slow),
        pytest.param(
            {"precision": "bf16-true", "cross_entropy": "chunked"}, marks=pytest.mark.slow
        ),
        pytest.param({"adapter": "lora", "layers": "nf4"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_largest_batch_runs_under_a_cap_and_five_percent_more_does_not(axes):
    cap, train = 20 * 10**6, SHORT | {"eval_samples": 256}
    largest = estimated(GPT, train, target("npu", cap), **axes).max_batch_size
    statuses = [
        simulated.trial(GPT, train | {"batch_size": size}, cap=cap, **axes).result.status
        for size in (largest, math.ceil(1.05 * largest))
    ]
    assert largest > 20
    assert statuses == ["ok", "oom"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_largest_batch_is_the_same_from_any_start_and_is_the_last_that_fits(device):
    on = target(device, 50 * 10**6 + 10**9 * (device == "cuda"))
    largest = estimated(GPT, on=on).max_batch_size
    at, above = (estimated(GPT, {"batch_size": largest + more}, on) for more in (0, 1))
    assert (at.fits, above.fits) == (True, False)
    assert at.max_batch_size == above.max_batch_size == largest


def test_batch_norm_that_cannot_fit_has_no_batch():
    found = estimated(MODELS["resnet"], on=target(memory=10**5))
    assert (found.fits, found.max_batch_size) == (False, 0)
