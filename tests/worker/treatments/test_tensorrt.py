import dataclasses
import sys
from pathlib import Path

import pytest
import torch
from support.compiling import clean_compiler, net
from support.trials import GPT, cell, host, trial, verdict

from optlab.analysis.snippet import snippet
from optlab.errors import InputError
from optlab.plan.rules import judge

STAND_INS = Path(__file__).parents[2] / "support" / "stand_ins"


def _forget():
    return {n: sys.modules.pop(n) for n in list(sys.modules) if n.startswith("torch_tensorrt")}


@pytest.fixture
def library(monkeypatch):
    """The stand-in's state."""
    real = _forget()
    monkeypatch.syspath_prepend(STAND_INS)
    with clean_compiler():
        registry = torch._dynamo.backends.registry
        for name in ("tensorrt", "torch_tensorrt", "aot_torch_tensorrt_aten"):
            registry._BACKENDS.pop(name, None)
            registry._COMPILER_FNS.pop(name, None)
        import torch_tensorrt

        yield torch_tensorrt.state
    _forget()
    sys.modules.update(real)


def infer(workload=None, precision="fp32", device="cpu", **options):
    compiler = {"name": "tensorrt", "options": options}
    return trial(
        workload or net(), None, "inference", device, compile=compiler, precision=precision
    )


def test_engines_are_built_counted_and_timed(library):
    result = infer(optimization_level=2)
    assert result.status == "ok", result.reason
    assert (result.figures["tensorrt_engines"], result.figures["output_error"]) == (1, 0)
    assert result.figures["compile_cold_seconds"] > 0
    assert result.figures["compile_warm_seconds"] > 0
    assert library.engine_calls >= 12 + 5
    assert not library.dropped
    cold, warm = library.builds
    assert cold.optimization_level == 2
    assert cold.timing_cache_path == warm.timing_cache_path != type(cold)().timing_cache_path


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16-mixed"])
def test_only_the_tf32_cell_may_use_tf32(library, precision):
    infer(precision=precision)
    torch.set_float32_matmul_precision("highest")
    assert library.builds[0].disable_tf32 == (precision != "tf32")


@pytest.mark.parametrize("options", [{"min_block_size": 1000}, {"dryrun": True}])
def test_without_an_engine_it_is_inactive(library, options):
    result = infer(**options)
    assert result.status == "inactive"
    assert "expected TensorRT engines; saw 0" in result.reason


def test_parts_that_stay_in_pytorch_are_noted(library):
    result = infer(net(graph_break=True), min_block_size=3)
    assert result.status == "ok", result.reason
    assert any("stayed in PyTorch" in note for note in result.notes)


def test_a_failed_build_does_not_fall_back_to_eager(library):
    library.build_fails = True
    result = infer()
    assert (result.status, "could not be built" in result.reason) == ("crashed", True)


def test_an_engine_that_computes_something_else_is_inactive(library):
    library.output_factor = 1.01
    result = infer()
    assert result.status == "inactive"
    assert result.figures["output_error"] == pytest.approx(0.01, rel=1e-3)


def test_an_option_that_the_library_would_drop_is_invalid(library):
    result = infer(min_blok_size=1)
    assert (result.status, "min_block_size" in result.reason) == ("invalid", True)
    assert not library.builds


@pytest.mark.parametrize(
    "name", ["enabled_precisions", "require_full_compilation", "pass_through_build_failures"]
)
def test_options_that_would_falsify_the_label_are_bad_input(name):
    with pytest.raises(InputError, match=f"options.{name}"):
        cell(net(), compile={"name": "tensorrt", "options": {name: False}})


def test_the_winner_s_code_builds_engines_with_the_trial_s_settings(library):
    compiler = {"name": "tensorrt", "options": {"min_block_size": 1}}
    namespace = {}
    exec(snippet(cell(net(), measure="inference", compile=compiler)), namespace)
    trainer = namespace["Trainer"](torch.nn.Linear(4, 4), lambda model, x: model(x), device="cpu")
    trainer.loss(torch.ones(2, 4))
    [settings] = library.builds
    assert (settings.disable_tf32, settings.pass_through_build_failures) == (True, True)
    assert library.engine_calls == 1


def test_a_library_that_does_not_load_is_unavailable(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_tensorrt", None)
    result = infer()
    assert (result.status, "pip install" in result.reason) == ("unavailable", True)


@pytest.mark.parametrize("name", ["tensorrt", "torch_tensorrt", "aot_torch_tensorrt_aten"])
def test_training_is_invalid_and_points_to_inference(name):
    found = verdict(net(), compile=name)
    assert (found.status, "measure: inference" in found.reason) == ("invalid", True)


def test_it_needs_a_gpu_and_the_release_that_fits_torch():
    made = cell(net(), measure="inference", compile="tensorrt")
    gpu = dataclasses.replace(host(), device="cuda", packages={"torch": "2.12.1+cu130"})
    found = judge(made, gpu)
    assert found.status == "unavailable"
    assert 'pip install "torch-tensorrt==2.12.*"' in found.reason
    installed = dataclasses.replace(gpu, packages={"torch-tensorrt": "2.12.0"})
    assert judge(made, installed).status == "runnable"
    assert "CUDA device" in judge(made, dataclasses.replace(installed, device="cpu")).reason


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("fp16-mixed", 0.02)])
def test_the_real_library_builds_engines(precision, error):
    pytest.importorskip("torch_tensorrt")
    with clean_compiler():
        result = infer(GPT, precision, "cuda")
    assert result.status == "ok", result.reason
    assert result.figures["tensorrt_engines"] >= 1
    assert result.figures["output_error"] < error


@pytest.mark.gpu
def test_the_real_library_s_fallback_is_seen():
    pytest.importorskip("torch_tensorrt")
    with clean_compiler():
        assert infer(GPT, device="cuda", min_block_size=10**6).status == "inactive"
