import io
import json

import pytest
from rich.console import Console
from support.command import optlab as command
from support.trials import cell, host, trial, verdict

import optlab
from optlab import catalog
from optlab.catalog.traits import Trait
from optlab.config.suite import load_suite
from optlab.plan.cells import expand
from optlab.plan.memory import predict_all
from optlab.plan.rows import plan_rows
from optlab.report.plan import print_plan
from optlab.worker.estimate.shapes import shapes_of

KEYS = ("parameters", "weight_bytes", "grad_bytes", "state_bytes")
GPT = {"name": "gpt", "size": "tiny", "depth": 1, "width": 96, "context": 4}
SHORT = {"steps": 2, "batch_size": 2, "eval_samples": 2, "eval_every": 0}
FP16 = {"init_scale": 1}


def predicted(workload=GPT, **axes):
    return predict_all([cell(workload, SHORT, **axes)], shapes_of)[0]


def assert_matches_a_run(workload=GPT, **axes):
    if (found := verdict(workload, SHORT, **axes)).status == "unavailable":
        pytest.skip(found.reason)
    assert found.status == "runnable", found.reason
    result, prediction = trial(workload, SHORT, **axes), predicted(workload, **axes)
    assert result.status in ("ok", "inactive"), result.reason
    for key in KEYS:
        measured = getattr(result.memory, key)
        assert getattr(prediction, key) == (measured and pytest.approx(measured, rel=0.02)), key


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (Trait.COMPILES_ITSELF in entry.traits))
        for name, entry in catalog.techniques("optimizer").items()
    ],
)
def test_every_optimizer_is_within_two_percent_of_a_run(name):
    assert_matches_a_run(optimizer=name)


@pytest.mark.parametrize(
    "axes",
    [
        {"precision": "bf16-true"},
        {"precision": "bf16-true", "optimizer": {"name": "compact-sgd", "rounding": "correction"}},
        {"precision": "bf16-true", "optimizer": "galore-adafactor"},
        {"precision": "bf16-master", "optimizer": "galore-adamw"},
        {"precision": {"name": "bf16-master", "flatten": True}, "optimizer": "adamw-8bit"},
        {"precision": {"name": "fp16-lean", **FP16}},
        {"precision": "fp8-ao"},
        {"update": "in-backward", "precision": "bf16-master"},
        {"adapter": "lora", "optimizer": "prodigy"},
        {"adapter": {"name": "lora", "cast_frozen": True}, "precision": "bf16-mixed"},
        {"adapter": "lora", "layers": "nf4", "precision": "bf16-true"},
        {"adapter": "lora", "layers": {"name": "nf4", "double_quant": False}},
        {"adapter": {"name": "lora", "modules_to_save": "mlp"}, "layers": "int8"},
        {"layers": "int8"},
        {"layers": {"name": "bitnet", "norm": True}},
        {"layers": "bnb-embedding", "optimizer": "adamw-8bit"},
        {"optimizer": {"name": "q-galore", "int8_weights": True}},
        {"optimizer": {"name": "galore-adamw", "rank": 4, "target_modules": "mlp"}},
        {"measure": "inference", "layers": "int8"},
        {"workload": {"name": "resnet", "size": "tiny"}, "optimizer": "adafactor"},
    ],
    ids=str,
)
def test_other_techniques_are_within_two_percent_of_a_run(axes):
    assert_matches_a_run(**axes)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16-master"])
@pytest.mark.parametrize(
    "parallel", ["ddp", "fsdp2", *({"name": "deepspeed", "stage": n} for n in range(4))], ids=str
)
def test_two_ranks_are_within_two_percent_of_a_run(tmp_path, parallel, precision):
    axes = {"parallel": parallel, "precision": precision}
    if (found := verdict(GPT, SHORT, **axes)).status != "runnable":
        pytest.skip(found.reason)
    optlab.run({"workload": GPT, "train": SHORT, "matrix": axes}, out=tmp_path)
    measured, prediction = optlab.load(tmp_path).iloc[0], vars(predicted(**axes))
    known = {key: prediction[key] for key in KEYS if prediction[key] is not None}
    assert known == pytest.approx({key: measured[key] for key in known}, rel=0.02)


def test_sharding_divides_what_each_stage_shards():
    whole = predicted(precision="bf16-master")
    for parallel, weights in [({"name": "fsdp2"}, 4), ({"name": "deepspeed", "stage": 2}, 1)]:
        part = predicted(precision="bf16-master", parallel=parallel | {"ranks": 4})
        assert part.weight_bytes == pytest.approx(whole.weight_bytes / weights, rel=0.01)
        assert part.state_bytes == pytest.approx(12 * whole.parameters / 4, rel=0.01)


@pytest.mark.parametrize(
    ("precision", "size"), [("fp32", 8), ("bf16-true", 4), ("bf16-master", 12)]
)
def test_a_state_with_no_closed_form_is_traced(precision, size):
    rmsprop = {"target": "torch.optim:RMSprop", "momentum": 0.9}
    found = predicted(optimizer=rmsprop, precision=precision)
    assert found.state_bytes == size * found.parameters


def test_an_unknown_state_is_null_with_the_reason():
    found = predicted(optimizer="torch.optim:RMSprop", parallel="fsdp2")
    assert (found.weight_bytes, found.state_bytes) == (
        pytest.approx(2 * found.parameters, 0.01),
        None,
    )
    assert "optlab estimate" in found.memory_reason


def test_a_size_after_memory_points_to_estimate():
    status, _, error = command("plan", "memory", "train.steps=5", "--memory", "24GB")
    assert status == 2
    assert "optlab estimate memory train.steps=5 --memory 24GB" in error


OWN = """
import torch, optlab
def make(lazy):
    data = torch.utils.data.TensorDataset(torch.ones(8, 3))
    width = int(data.tensors[0].sum())  # which the meta device cannot do
    first = torch.nn.LazyLinear(width) if lazy else torch.nn.Linear(2**12, 2**12, bias=False)
    model = torch.nn.Sequential(first, torch.nn.Linear(3, width, bias=False))
    return optlab.Workload(model, lambda model, batch: 0, data, data)
"""


def test_a_users_workload_that_needs_values_is_still_predicted(tmp_path):
    (tmp_path / "needs_values.py").write_text(OWN)
    own = {"target": f"{tmp_path / 'needs_values.py'}:make"}
    assert predicted(own | {"lazy": True}).parameters is None
    assert "lazy layers" in predicted(own | {"lazy": True}).memory_reason
    own |= {"lazy": False}
    assert predicted(own).parameters == 2**24 + 3 * 24


def test_shapes_are_taken_per_model_and_not_per_cell():
    matrix = {
        "optimizer": [{"name": n, "lr": 1 / k} for n in ("adamw", "muon") for k in range(1, 26)],
        "precision": ["fp32", "tf32", "bf16-mixed", "bf16-true", "bf16-master"],
        "checkpointing": ["none", "recompute"],
    }
    asked = []
    cells = expand(load_suite({"workload": GPT, "matrix": matrix}), host())
    rows = plan_rows(cells, host(), lambda some: asked.extend(some) or shapes_of(some))
    assert (len(rows), len(asked)) == (500, 4)
    assert all(row["state_bytes"] for row in rows)


def test_the_command_plans_a_7b_model_for_hardware_that_is_not_here(tmp_path):
    suite = tmp_path / "big.yaml"
    suite.write_text(
        "workload: {name: llama, size: 7b}\n"
        "vary:\n"
        "  optimizer: [{name: adamw, label: '[red]a'}, paged-adamw-8bit]\n"
        "  precision: [fp32, tf32, fp8-te]\n"
        "  layers: [plain, nf4]\n"
    )
    status, out, _ = command("plan", suite, "--format", "json", "--device", "cpu")
    adamw, paged, tf32, fp8, nf4 = json.loads(out)
    count = 6_738_415_616  # LLaMA 7B, as published
    assert status == 0
    for row in (adamw, tf32, fp8):
        assert [row[key] for key in KEYS] == [count, 4 * count, 4 * count, 8 * count]
    assert paged["status"] == "unavailable"
    assert paged["state_bytes"] == pytest.approx(2 * count, rel=0.02)
    assert (nf4["status"], nf4["weight_bytes"]) == ("invalid", None)
    console = Console(file=io.StringIO())
    print_plan(load_suite(suite), host(), json.loads(out), console)
    table = " ".join(console.file.getvalue().split())
    assert "[red]a runnable 6.74B 27.0 GB 27.0 GB 53.9 GB 108 GB" in table
    assert "Activations and temporary buffers come on top" in table
    assert " GB" not in command("plan", suite, "--no-memory")[1]
