"""The public names. Users' scripts rely on them: add to these lists, and take nothing away."""

import importlib
import inspect
import json
from pathlib import Path

import pytest
import typer.main
from support.command import optlab as command

import optlab
from optlab import catalog, nn, optim
from optlab.analysis.rows import KEYS, TRIAL_KEYS
from optlab.cli import app
from optlab.config.suite import load_suite
from optlab.schema.estimate import Estimate

EXPORTS = {
    "optlab": "InputError Workload curves estimate inject load nn optim run search testing",
    "optlab.optim": """
        Builder CompactAdamW CompactLion CompactMuon CompactSGD DynamicLossScaler
        FusedDAdaptAdam FusedProdigy FusedScheduleFreeAdamW GaLoreAdafactor GaLoreAdamW
        GaLoreAdamW8bit InBackward MasterWeights MemoryEfficientFP16 QGaLoreAdamW8bit create
        galore_param_groups is_schedule_free lr_factor param_groups""",
    "optlab.optim.galore": """
        GaLoreAdafactor GaLoreAdamW GaLoreAdamW8bit GaLoreOptimizer Int8Weight Projection
        QGaLoreAdamW8bit dequantize_weights galore_param_groups quantize_weights""",
    "optlab.nn": """
        BitLinear QATLinear Replacement add_lora cast_trainable cast_weights checkpoint_blocks
        chunk_loss chunked_cross_entropy convert_embedding convert_fp8 convert_int8_matmuls
        convert_linear fake_quantize find_blocks find_head find_heads find_roles fp8_autocast
        keeping_modes load_weights lora_state_dict prepare_kbit read_weights replace_embedding
        replace_linear set_qat_step start_training""",
    "optlab.testing": """
        Capabilities ConformanceError benchmarks check_optimizer checks_for run_check
        state_bytes""",
}
VALUES = {
    "optimizer": """
        adamw adamw-fused adam sgd adagrad adafactor muon adam-8bit adamw-8bit paged-adamw-8bit
        sgd-8bit adagrad-8bit lion-8bit dadapt-adam dadapt-adamw dadapt-sgd dadapt-adagrad prodigy
        schedulefree-adamw schedulefree-sgd schedulefree-radam galore-adamw galore-adafactor
        galore-adamw-8bit q-galore compact-adamw compact-lion compact-sgd prodigy-fused
        dadapt-adamw-fused schedulefree-adamw-fused torchao-adamw-8bit torchao-adamw-4bit
        flash-adamw compact-muon
        soap kron normuon ademamix mars lion prodigy-schedulefree""",
    "precision": """
        fp32 tf32 bf16-mixed fp16-mixed bf16-true bf16-master fp16-master fp16-lean fp8-te
        fp8-ao mxfp8-ao int8-ao""",
    "compile": "eager aot-eager inductor cudagraphs tensorrt",
    "layers": "plain int8 nf4 bnb-embedding bitnet qat-int8",
    "adapter": "none lora",
    "checkpointing": "none recompute offload",
    "cross_entropy": "full chunked",
    "update": "after-backward in-backward",
    "parallel": "single ddp fsdp2 deepspeed",
    "workload": "gpt llama vit resnet mlp hf",
    "measure": "train optimizer-step inference",
}
FLAGS = {
    "run": """
        --out --retry --device --devices --shard --launcher --partition --gpus --time-limit --cpus
        --memory --job-memory --account --sbatch""",
    "search": """
        --memory --time --objective --out --device --format --devices --launcher --partition --gpus
        --time-limit --cpus --job-memory --account --sbatch""",
    "plan": "--format --device --memory",
    "estimate": "--memory --gpu --device --format",
    "report": "--format --trials -o --output --target-loss --chart",
    "recommend": "--memory --target-loss --objective --workload --format --for",
    "compare": "--max-slowdown --max-memory-growth --max-loss-increase --format",
    "convert": "--from -o --output --force --strict",
    "doctor": "--device",
    "selftest": "--device --minutes --out",
    "list": "",
    "init": "",
}
ROW_KEYS = """
    label workload optimizer precision compile layers adapter checkpointing update parallel status
    reason lr val_loss loss_vs_baseline step_seconds samples_per_second emulated parameters
    weight_bytes grad_bytes state_bytes peak_bytes seed losses batch_size accumulation clip schedule
    steps train_seconds loss_call speed_call loss_seeds_needed speed_seeds_needed best_val_loss
    best_step time_to_target_ratio cross_entropy speed_vs_baseline
    needed_bytes eval_peak_bytes context_bytes tflops_per_second matmul_peak_share enqueue_seconds
    host_bound_share bound_by"""
ANSWER_KEYS = """
    winner ties lost verdict snippet decided open next
    speedup speedup_low speedup_high dropped trials steps_trained"""
ESTIMATE_KEYS = "activation_bytes peak_bytes needed_bytes fits max_batch_size"
SUITE_KEYS = {
    "train": {"seconds": 60, "eval_samples": "auto"},
    "matrix": {
        "batch_size": [8, 32],
        "accumulation": [1, 2],
        "clip": [1.0, 2.0],
        "schedule": ["constant", "cosine"],
        "cross_entropy": ["full", "chunked"],
        "optimizer": [{"name": "adamw", "param_groups": {"embeddings": {"lr_scale": 10}}}],
    },
    "min_effect": {"loss": "0.5%"},
}
KEYWORDS = {
    optlab.search: "suite out memory time objective",
    optlab.estimate: "suite memory gpu device",
    optlab.Workload: "model loss train val",
}
ARGUMENTS = {
    optlab.run: "suite out",
    optlab.load: "directory trials",
    optlab.curves: "directory",
    nn.chunked_cross_entropy: "hidden weight targets bias ignore_index",
    optim.create: "name model_or_params",
    optim.galore_param_groups: "model rank target_modules",
    optim.DynamicLossScaler: "init_scale scale_window tolerance threshold min_loss_scale",
    optim.MasterWeights: "params make_optimizer scaler flatten aggregate_norm check_finite",
    optim.MemoryEfficientFP16: "params make_optimizer scaler",
    optim.InBackward: "params make_optimizer",
    optim.CompactAdamW: "params lr betas eps weight_decay amsgrad",
    optim.CompactAdamW.torch_state_dict: "self",
    optim.CompactSGD.load_torch_state_dict: "self state_dict",
    optim.CompactMuon: "params lr betas eps weight_decay",
    optim.CompactSGD: "params lr momentum dampening weight_decay nesterov",
    nn.replace_linear: "model kind",
    nn.replace_embedding: "model kind",
    nn.cast_trainable: "model frozen_dtype",
}


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_are_the_listed_ones(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == EXPORTS[name].split()
    assert all(each in dir(module) and getattr(module, each) for each in module.__all__)


@pytest.mark.parametrize("axis", VALUES)
def test_each_axis_has_its_values_and_its_default(axis):
    names = VALUES[axis].split()
    assert [catalog.find(axis, name).name for name in names] == names
    assert catalog.default(axis).name == names[0]


@pytest.mark.parametrize("name", FLAGS)
def test_each_command_has_its_flags(name):
    params = typer.main.get_command(app).commands[name].params
    assert set(FLAGS[name].split()) <= {flag for param in params for flag in param.opts}


@pytest.mark.parametrize(
    ("name", "option", "values"),
    [
        ("report", "format", "table markdown html csv json parquet tensorboard latex pdf png svg"),
        ("recommend", "for", "torch trainer lightning"),
    ],
)
def test_options_keep_their_values(name, option, values, tmp_path):
    _, _, err = command(name, tmp_path, f"--{option}", "?")
    assert [value for value in values.split() if f"'{value}'" not in err] == []


def test_suites_have_their_keys():
    resolved = load_suite({"workload": "gpt"} | SUITE_KEYS).resolved()
    assert all(set(keys) <= set(resolved[part]) for part, keys in SUITE_KEYS.items())


def test_a_searchs_answer_has_its_keys_and_those_of_recommend():
    _, out, _ = command(
        "recommend", Path(__file__).parent / "fixtures/format-2/search", "--format=json"
    )
    assert set(ANSWER_KEYS.split()) <= set(json.loads(out))


@pytest.mark.parametrize("function", KEYWORDS, ids=lambda function: function.__name__)
def test_functions_keep_their_keywords(function):
    assert set(KEYWORDS[function].split()) <= set(inspect.signature(function).parameters)


def test_rows_have_their_keys():
    assert set(ROW_KEYS.split()) <= {*KEYS, *TRIAL_KEYS}
    assert set(ESTIMATE_KEYS.split()) <= set(Estimate.model_fields)


@pytest.mark.parametrize("function", ARGUMENTS, ids=lambda function: function.__name__)
def test_arguments_keep_their_names_and_places(function):
    first = ARGUMENTS[function].split()
    assert list(inspect.signature(function).parameters)[: len(first)] == first
