import json

import pytest
from support.command import optlab as command

import optlab
from optlab.catalog.gpus import find_gpu
from optlab.plan.ladder import LADDER

CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 2, "n_positions": 512}
CRASHES = """
import os
from optlab.workloads.reference import build
def make(dies):
    if dies:
        os._exit(3)
    return build("mlp", size="tiny")
"""


def test_a_config_alone_gets_the_ladder(tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps(CONFIG))
    status, out, error = command(
        "estimate", tmp_path / "mine.json", "--gpu", "3070", "--format", "json"
    )
    assert status == 0, error
    rows = json.loads(out)
    first, last = rows[0], rows[-1]
    assert len(rows) == len(LADDER)
    assert (first["optimizer"], first["precision"], first["adapter"]) == ("adamw", "fp32", "none")
    assert (last["layers"], last["adapter"]) == ("nf4", "lora")
    assert all(row["fits"] and row["peak_bytes"] < row["needed_bytes"] for row in rows)
    # The logits are nearly all of it: three fp32 copies, and room for a fourth.
    room = find_gpu("3070").memory_bytes - 2**30
    assert first["max_batch_size"] == pytest.approx(room / (4 * 4 * 512 * 50257), rel=0.25)
    assert last["max_batch_size"] > 4 * first["max_batch_size"]


def test_the_table_marks_bounds_and_gives_reasons(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "workload: {name: llama, size: 3.1-70b, depth: 2}\n"
        "vary:\n"
        "  optimizer: [{name: adamw, label: '[red]a'}]\n"
        "  compile: [eager, inductor]\n"
        "  precision: [fp32, fp8-te]\n"
        "  layers: [plain, nf4]\n"
    )
    status, out, error = command("estimate", tmp_path / "s.yaml", "--memory", "24GB")
    assert status == 0, error
    text = " ".join(out.split())
    assert "Batches of 16 x 2,048 tokens" in text
    for words in ("[red]a", " no 0 ", "maybe", "< is an upper bound", "only on a GPU", "invalid:"):
        assert words in text


def test_the_table_explains_its_names_and_adamws_temporary():
    words = ("workload.size=large", "matrix.precision=[fp32, bf16-mixed]", "--memory", "10MB")
    status, out, error = command("estimate", "mlp", *words)
    assert status == 0, error
    text = " ".join(out.split())
    assert "M parameters) on a CUDA device" in text
    assert "matrix.precision=bf16-mixed fp32 weights under bf16 autocast" in text
    assert "matrix.optimizer=adamw-fused holds none" in text


def test_a_cell_that_ends_its_process_loses_only_its_own_estimate(tmp_path):
    (tmp_path / "dies.py").write_text(CRASHES)
    own = [{"target": f"{tmp_path}/dies.py:make", "dies": x, "label": str(x)} for x in (1, 0)]
    dead, alive = optlab.estimate({"workload": own}, memory="1GB", device="cpu")
    assert (dead["fits"], alive["fits"]) == (None, True)
    assert "exited with status 3" in dead["memory_reason"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["gpt", "--gpu", "h1000"], "H100"),
        (["gpt", "--gpu", "t4", "--memory", "8GB"], "cannot go with --memory"),
        (["gpt", "--memory", "lots"], "--memory"),
        (["gpt", "--device", "mps"], "cuda or cpu"),
        (["gone.yaml"], "neither a file nor a built-in suite"),
        (["quickstrat"], "quickstart"),
        (["other.json"], "other.json: has neither"),
        (["."], "has no config.json"),
        (["~nobody-at-all/model"], "is not a folder"),
        (["model.safetensors"], "holds weights"),
        (["odd.json", "--device", "mps"], "cuda or cpu"),
    ],
)
def test_bad_input_is_refused(tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text("{}")
    (tmp_path / "odd.json").write_text(json.dumps(CONFIG | {"text_config": 3}))
    (tmp_path / "model.safetensors").touch()
    status, _, error = command("estimate", *words)
    assert status == 2
    assert cause in error


@pytest.mark.parametrize(
    ("name", "gibibytes"),  # as torch's out-of-memory errors report these cards
    [
        ("Tesla T4", 14.75),
        ("NVIDIA GeForce RTX 4090", 23.64),
        ("NVIDIA A100-SXM4-40GB", 39.50),
        ("a100", 79.25),
        ("l40", 44.40),
    ],
)
def test_a_card_has_about_what_torch_reports_and_no_more(name, gibibytes):
    assert 0.985 * gibibytes < find_gpu(name).memory_bytes / 2**30 <= gibibytes
