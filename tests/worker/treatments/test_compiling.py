import dataclasses
import json
import os
import subprocess
import sys
import textwrap

import pytest
import torch
from support import compiling
from support.compiling import clean_compiler, net
from support.programs import require_program
from support.trials import GPT, cell, host, trial, verdict

from optlab.plan.rules import judge

COUNTING = {"target": "support.compiling:counting"}
REDUCE_OVERHEAD = {"name": "inductor", "mode": "reduce-overhead"}


@pytest.fixture(autouse=True)
def _clean():
    with clean_compiler():
        yield


def ok(*args, **settings):
    result = trial(*args, **settings)
    assert result.status == "ok", result.reason
    return result


def inactive(*args, **settings):
    result = trial(*args, **settings)
    assert result.status == "inactive", result.reason
    return result


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_aot_eager_trains_as_eager_does(dropout):
    """Its trial passes draw no random number away from training, and leave no gradient behind."""
    train = {"accumulation": 2}
    compiled = ok(net(dropout=dropout), train, compile="aot-eager")
    assert compiled.losses == pytest.approx(ok(net(dropout=dropout), train).losses, rel=1e-5)
    assert (compiled.figures["graphs"], compiled.figures["graph_breaks"]) == (1, 0)
    assert compiled.notes == []


def test_inductor_trains_as_eager_does_and_starts_faster_from_its_cache():
    require_program("g++")
    result = ok(net(), compile="inductor")
    assert result.losses == pytest.approx(ok(net()).losses, rel=1e-4)
    assert 0 < result.figures["compile_warm_seconds"] < result.figures["compile_cold_seconds"] / 2
    assert result.timing.untimed_seconds < result.figures["compile_cold_seconds"] / 2


def test_a_shared_cache_gives_no_cold_time():
    before = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    figures = ok(net(), compile=COUNTING | {"cold": False}).figures
    assert "compile_cold_seconds" not in figures
    assert figures["compile_warm_seconds"] > 0
    assert before is None or os.environ["TORCHINDUCTOR_CACHE_DIR"] == before


def test_a_target_backend_runs_every_step_and_gets_its_options():
    ok(net(), {"steps": 12}, compile=COUNTING | {"options": {"level": 2}})
    assert compiling.calls == [{"level": 2}] * (2 + 2 + 12)  # cold, warm, steps; no evaluation


def test_graph_breaks_are_counted_or_refused():
    figures = ok(net(graph_break=True), compile=COUNTING).figures
    assert figures["graphs"] > 1
    assert figures["graph_breaks"] >= 1
    torch._dynamo.reset()
    result = trial(net(graph_break=True), compile=COUNTING | {"fullgraph": True})
    assert (result.status, "Leave fullgraph out" in result.reason) == ("invalid", True)


@pytest.mark.parametrize(
    ("backend", "measure", "what"),
    [
        ("skips_activation", "train", "loss"),
        ("skips_activation", "inference", "output"),
        ("halves_gradients", "train", "gradient norm"),
    ],
)
def test_a_backend_that_computes_something_else_is_inactive(backend, measure, what):
    result = inactive(net(), measure=measure, compile=f"support.compiling:{backend}")
    assert f"a first {what} within" in result.reason


def test_other_dropout_masks_are_no_disagreement(monkeypatch):
    def other_masks(graph, inputs):
        return lambda *args: (torch.rand(7), graph(*args))[1]

    monkeypatch.setattr(compiling, "counting", other_masks)
    result = ok(net(dropout=0.5), compile=COUNTING)
    assert result.losses[0] != pytest.approx(ok(net(dropout=0.5)).losses[0], rel=1e-2)


@pytest.mark.parametrize("measure", ["train", "inference"])
def test_compiling_in_the_timed_steps_is_counted_and_inactive(measure):
    train = {"steps": 20, "eval_every": 0, "eval_samples": 4}
    result = inactive(net(new_tag_every=16), train, measure, compile=COUNTING)
    assert "1 new graphs" in result.reason
    assert result.figures["timed_recompiles"] == 1


def test_giving_up_before_the_timed_steps_is_inactive():
    result = inactive(net(new_tag_every=1), {"steps": 16, "untimed_steps": 14}, compile=COUNTING)
    assert "recompile limit" in result.reason
    assert result.figures["timed_recompiles"] == 0
    assert any("compiled again" in note for note in result.notes)


@pytest.mark.parametrize(
    "compiler",
    ["cudagraphs", REDUCE_OVERHEAD, {"name": "inductor", "options": {"triton.cudagraphs": True}}],
)
def test_cuda_graphs_are_unavailable_on_a_cpu(compiler):
    found = verdict(net(), compile=compiler)
    assert (found.status, "captures nothing" in found.reason) == ("unavailable", True)


def test_cudagraphs_forced_onto_a_cpu_is_inactive():
    assert "CUDA graphs; saw 0 recorded" in inactive(net(), compile="cudagraphs").reason


def test_a_misspelled_inductor_option_is_invalid():
    result = trial(net(), compile={"name": "inductor", "options": {"max_autotun": True}})
    assert (result.status, "max_autotun" in result.reason) == ("invalid", True)


def test_inductor_needs_a_compiler():
    found = judge(cell(net(), compile="inductor"), dataclasses.replace(host(), compiler=None))
    assert (found.status, "g++" in found.reason) == ("unavailable", True)


def test_a_backend_without_its_library_is_unavailable():
    result = trial(net(), compile="support.compiling:needs_a_library")
    assert (result.status, "absent" in result.reason) == ("unavailable", True)


def run_command(folder, compilers, **environment):
    (folder / "mine.py").write_text(
        textwrap.dedent("""
            import torch, optlab

            @torch._dynamo.register_backend
            def my_backend(graph, inputs):
                return graph

            def make():
                data = list(torch.randn(8, 4))
                loss = lambda model, x: model(x).square().mean()
                return optlab.Workload(torch.nn.Linear(4, 4), loss, data, data)
        """)
    )
    suite = {"workload": "mine.py:make", "train": {"steps": 6}, "matrix": {"compile": compilers}}
    (folder / "suite.json").write_text(json.dumps(suite))
    for words in (["run", "suite.json", "--out", "out"], ["report", "out", "--format", "json"]):
        done = subprocess.run(
            [sys.executable, "-m", "optlab", *words, *["--device", "cpu"] * (words[0] == "run")],
            cwd=folder,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
    return {row["compile"]: row for row in json.loads(done.stdout)}


def test_registered_backends_run_by_name_if_their_libraries_are_there(tmp_path):
    rows = run_command(tmp_path, ["my_backend", "tvm", "openxla"])
    assert (rows["my_backend"]["status"], rows["my_backend"]["graphs"]) == ("ok", 1)
    for name, library in {"tvm": "apache-tvm", "openxla": "torch-xla"}.items():
        if library not in host().packages:
            assert rows[name]["status"] == "unavailable"
            assert f"pip install {library}" in rows[name]["reason"]


def test_with_dynamo_switched_off_no_compiler_is_ok(tmp_path):
    rows = run_command(tmp_path, ["eager", "aot-eager"], TORCHDYNAMO_DISABLE="1")
    assert (rows["eager"]["status"], rows["aot-eager"]["status"]) == ("ok", "inactive")
    assert "TORCHDYNAMO_DISABLE" in rows["aot-eager"]["reason"]


@pytest.mark.gpu
@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("compiler", ["cudagraphs", REDUCE_OVERHEAD])
def test_cuda_graphs_are_captured_and_train_as_eager_does(compiler, accumulation):
    settings = {"train": {"accumulation": accumulation}, "device": "cuda"}
    captured, eager = ok(GPT, compile=compiler, **settings), ok(GPT, **settings)
    assert any(each.claim == "CUDA graphs" for each in captured.evidence)
    assert captured.losses == pytest.approx(eager.losses, rel=1e-3)
    # Replays allocate nothing, so a peak read from them alone would leave out the activations.
    assert captured.memory.activation_bytes > eager.memory.activation_bytes / 4


@pytest.mark.gpu
@pytest.mark.parametrize("compiler", ["inductor", "cudagraphs", REDUCE_OVERHEAD])
def test_inference_compiles_on_cuda(compiler):
    result = ok(GPT, measure="inference", compile=compiler, device="cuda")
    assert result.figures["output_error"] < 1e-4
