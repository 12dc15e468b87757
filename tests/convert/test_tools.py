"""TRL, axolotl, LLaMA-Factory and ms-swift, and the tools that are refused."""

import json
from pathlib import Path

import pytest
from support import tiny_hub
from support.trials import trial

from optlab.config.document import read_document
from optlab.convert import convert_file
from optlab.errors import InputError

MODEL = {"name": "hf", "model": "some-org/some-model"}
SWIFT = "swift sft --model some-org/some-model --max_length 64 --torch_dtype bfloat16"


def sample(name):
    return read_document(Path(__file__).parent / "samples" / f"{name}.yaml").value


def test_trl(convert):
    got = convert(sample("trl"))
    data = {"data": "some-org/some-chats", "format": "messages", "packing": True}
    assert (got.kind, got.workload) == ("trl", MODEL | {"revision": "v2", "context": 1024} | data)
    lora = {"rank": 4, "alpha": 32, "dropout": 0.05, "targets": ["q_proj", "v_proj"]}
    assert got.axes["adapter"] == {"name": "lora", **lora, "cast_frozen": True}
    assert got.axes["layers"] == {"name": "nf4", "double_quant": False}
    assert got.axes["optimizer"]["lr"] == 2e-5
    names = [got.axes[axis]["name"] for axis in ("precision", "checkpointing", "cross_entropy")]
    assert (names, list(got.left)) == (["bf16-mixed", "recompute", "chunked"], ["logging_steps"])
    assert "adapter" not in convert(sample("trl") | {"use_peft": False, "load_in_4bit": False}).axes
    assert convert(sample("trl") | {"use_rslora": True}).axes["adapter"]["alpha"] / 4 == 32 / 4**0.5
    assert "peft picks" in convert(sample("trl") | {"lora_target_modules": None}).warnings


@pytest.mark.parametrize(
    ("record", "form", "loss_on"),
    [
        ({"messages": []}, "messages", "all"),
        ({"prompt": ""}, "pairs", None),
        ({"text": ""}, "text", None),
    ],
)
def test_trl_takes_its_loss_from_the_form_of_the_records(convert, tmp_path, record, form, loss_on):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    got = convert(
        sample("trl") | {"dataset_name": "a.jsonl", "assistant_only_loss": False}
    ).workload
    assert (got["format"], got.get("loss_on"), "packing" in got) == (form, loss_on, form != "text")


def test_axolotl(convert):
    got = convert(sample("axolotl"))
    assert (got.kind, got.warnings, list(got.left)) == ("axolotl", "", ["wandb_project"])
    assert got.workload == MODEL | {
        "context": 256,
        "data": "some-org/some-chats",
        "format": "messages",
        "split": "train[:500]",
        "messages_field": "turns",
        "packing": True,
        "loss_on": "all",
    }
    assert [got.train[key] for key in ("epochs", "batch_size", "accumulation")] == [2, 2, 4]
    schedule = {"name": "cosine", "warmup": 0.1, "from_zero": True, "min_ratio": 0.2}
    assert got.train["schedule"] == schedule
    assert got.axes["adapter"] == {"name": "lora", "rank": 32, "alpha": 16, "cast_frozen": True}
    assert got.axes["layers"] == {"name": "nf4", "double_quant": True}
    optimizer = {"name": "paged-adamw-8bit", "param_groups": {"lora_B": {"lr_scale": 4}}}
    assert got.axes["optimizer"].items() >= optimizer.items()


@pytest.mark.parametrize(
    ("steps", "ratio", "warmup"), [(50, None, 2), (9000, None, 100), (39, 0.1, 3)]
)
def test_axolotls_warm_up(convert, steps, ratio, warmup):
    got = convert(sample("axolotl") | {"max_steps": steps, "warmup_ratio": ratio})
    assert got.train["schedule"]["warmup"] == warmup


def test_llama_factory(convert, tmp_path):
    assert "dataset_info.json" in convert(sample("factory")).warnings
    (tmp_path / "data").mkdir()
    entry = {"hf_hub_url": "some-org/notes", "columns": {"prompt": "question"}}
    (tmp_path / "data/dataset_info.json").write_text(
        json.dumps({"notes": entry, "other": {"a": 1}})
    )
    got = convert(sample("factory"))
    assert (got.kind, got.warnings, got.train["epochs"]) == ("llama-factory", "", 3)
    assert got.workload == MODEL | {
        "context": 128,
        "data": "some-org/notes",
        "format": "alpaca",
        "prompt_field": "question",
        "split": "train[:40]",
    }
    lora = {"name": "lora", "rank": 8, "targets": ["q_proj", "v_proj"], "cast_frozen": True}
    assert (got.axes["adapter"], got.axes["layers"]) == (lora, {"name": "int8", "threshold": 6})


@pytest.mark.parametrize(
    ("config", "precision"),
    [
        ({"finetuning_type": "full", "bf16": True}, "bf16-mixed"),
        ({"finetuning_type": "full", "pure_bf16": True}, "bf16-true"),
        ({"base_model": "a/b"}, "bf16-true"),
        ({"base_model": "a/b", "fsdp": ["full_shard"]}, "bf16-mixed"),
        ({"base_model": "a/b", "bf16": False, "tf32": True}, "tf32"),
        ({"use_peft": False, "fp16": True}, "fp16-mixed"),
        ("swift sft --model a/b --tuner_type full", "bf16-true"),
    ],
)
def test_each_tool_has_its_own_precision(convert, config, precision):
    assert convert(config).axes["precision"]["name"] == precision


@pytest.mark.parametrize(
    "name", ["axolotl", *(pytest.param(x, marks=pytest.mark.slow) for x in ("trl", "factory"))]
)
def test_a_converted_suite_trains_on_its_own_data(convert, tmp_path, name):
    pytest.importorskip("peft")
    pytest.importorskip("bitsandbytes")
    record = {"instruction": "Count", "output": "1 2 3"}
    if name != "factory":
        turns = [{"role": "user", "content": "Count"}, {"role": "assistant", "content": "1 2 3"}]
        record = {"turns" if name == "axolotl" else "messages": turns}
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(record)}\n" * 60)
    (tmp_path / "dataset_info.json").write_text('{"notes": {"file_name": "a.jsonl"}}')
    config = sample(name) | {"max_steps": 6}
    config["base_model" if name == "axolotl" else "model_name_or_path"] = tiny_hub.llama(
        tmp_path / "m"
    )
    if name == "axolotl":
        config["datasets"][0]["path"] = "a.jsonl"
        config |= {"optimizer": "adamw_torch", "sequence_len": 64, "gradient_accumulation_steps": 1}
    elif name == "trl":
        config |= {"dataset_name": "a.jsonl", "max_length": 64, "per_device_train_batch_size": 2}
        del config["model_revision"]
    else:
        config |= {"dataset_dir": ".", "cutoff_len": 64}
    got = convert(config)
    assert ("the whole of a file" in got.warnings) == (name != "trl")
    result = trial(got.workload, got.train, **got.axes)
    assert (result.status, len(result.losses)) == ("ok", 6), result.reason


def test_llama_factorys_galore(convert):
    config = {"finetuning_type": "full", "galore_update_interval": 9, "galore_layerwise": True}
    got = convert(config | {"use_galore": True})
    options = {"rank": 16, "update_proj_gap": 9, "scale": 2, "target_modules": ["all-linear"]}
    assert got.axes["optimizer"].items() >= options.items()
    assert (got.axes["update"], got.train["clip"]) == ({"name": "in-backward"}, 0)
    assert convert(config).axes["optimizer"]["name"] == "adamw-fused"


def test_swift(convert):
    got = convert(f"NPROC_PER_NODE=2 {SWIFT} --per_device_train_batch_size 3 --optimizer muon")
    assert (got.train["accumulation"], got.axes["optimizer"]["name"]) == (3, "muon")
    assert convert(f"{SWIFT} --quant_method bnb --quant_bits 4").axes["layers"]["double_quant"]
    assert "bitsandbytes" in convert(f"{SWIFT} --quant_method hqq --quant_bits 4").warnings
    assert "nnodes" in convert(f"NNODES=2 {SWIFT}").warnings
    assert "data" not in convert(f"{SWIFT} --dataset a/b").workload
    assert convert(f"{SWIFT} --dataset a/b --use_hf true").workload["data"] == "a/b"


@pytest.mark.parametrize(
    ("name", "change"),
    [("axolotl", {"rl": "dpo"}), ("factory", {"stage": "rm"}), ("trl", {"beta": 0.1})],
)
def test_another_loss_is_the_first_warning(convert, name, change):
    got = convert(sample(name) | change)
    assert got.warnings.startswith("The config trains with another loss")
    assert "data" not in got.workload


def test_a_key_that_is_not_known_is_a_warning_and_is_not_said_to_be_missing(convert):
    assert convert({"max_steps": 1, "mystery": 1}).warnings.endswith("does not read it.")


def test_trainers_schedule_on_a_schedule_free_optimizer_is_a_warning(convert):
    config = {"optim": "schedule_free_adamw", "warmup_steps": 4}
    assert "linear schedule" in convert(config).warnings
    plain = convert(config | {"lr_scheduler_type": "constant"})
    assert (plain.warnings, plain.train["schedule"]["warmup"]) == ("", 4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"output_dir": "o", "optimizer": {"_component_": "torch.optim.SGD"}}, "for torchtune"),
        ("tune run lora --config a.yaml", "for torchtune"),
        ("python -m verl.trainer.main_ppo data.a=1 trainer.b=2", "for verl"),
        ("python a.py trainer.devices=1 model.optim.name=fused_adam", "for NeMo"),
        ("megatron sft --model a/b --lr 1e-4", "for Megatron-SWIFT"),
        ({"compute_environment": "LOCAL_MACHINE", "num_processes": 2}, "Accelerate's launcher"),
        ({"model": "a/b", "train_dataset": "c", "learning_rate": 1}, "v1 trainer"),
        ("swift infer --model a/b --max_length 5", "trains nothing"),
    ],
)
def test_other_tools_are_refused_by_name(convert, config, message):
    with pytest.raises(InputError, match=message):
        convert(config)


@pytest.mark.parametrize(
    ("program", "warned"),
    [
        *((f"trl {x}", True) for x in ("dpo", "kto", "reward", "rloo")),
        *((f"python {x}.py", True) for x in ("ppo", "online_dpo", "dpo_vlm", "reward_modeling")),
        *((x, False) for x in ("trl sft", "python sft_vlm.py", "python repo.py")),
    ],
)
def test_a_program_with_another_loss_is_a_warning(convert, program, warned):
    got = convert(f"{program} --model_name_or_path a/b --learning_rate 1e-4")
    assert ("another loss" in got.warnings) == warned


def test_toml_is_refused_by_name(tmp_path):
    (tmp_path / "a.toml").write_text('[optimizer]\nname = "AdamW"\n')
    with pytest.raises(InputError, match="is TOML"):
        convert_file(tmp_path / "a.toml")


@pytest.mark.parametrize("on", [True, False])
def test_quantized_collectives_change_the_training(convert, on):
    got = convert({"zero_optimization": {"stage": 3, "zero_quantized_gradients": on}})
    assert ("zero_quantized_gradients" in got.warnings) == on
