import json

import pytest
import torch

from optlab.convert.draft import STAND_IN, STAND_IN_MODULES
from optlab.optim.schedules import lr_factor


def test_defaults_are_those_of_the_installed_trainer(convert):
    fields = pytest.importorskip("transformers").TrainingArguments.__dataclass_fields__
    theirs = {name: field.default for name, field in fields.items()}
    got = convert({"max_steps": 10})
    assert got.axes["optimizer"] == {
        "name": {"adamw_torch_fused": "adamw-fused"}[theirs["optim"]],
        "lr": theirs["learning_rate"],
        "weight_decay": theirs["weight_decay"],
        "betas": [theirs["adam_beta1"], theirs["adam_beta2"]],
        "eps": theirs["adam_epsilon"],
    }
    assert got.train == {
        "eval_samples": "auto",
        "steps": 10,
        "batch_size": theirs["per_device_train_batch_size"],
        "clip": theirs["max_grad_norm"],
        "schedule": {"name": theirs["lr_scheduler_type"], "warmup": 0},
    }


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("linear", {}),
        ("cosine", {}),
        ("constant", {}),
        ("constant_with_warmup", {}),
        ("cosine_with_min_lr", {"min_lr": 0.02}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.3}),
        ("cosine_with_restarts", {"num_cycles": 1}),
        ("polynomial", {"lr_end": 0.01}),
        ("polynomial", {}),
        (
            "warmup_stable_decay",
            {"num_decay_steps": 12, "decay_type": "linear"},
        ),
    ],
)
def test_schedules_follow_trainers(convert, kind, extra):
    transformers = pytest.importorskip("transformers")
    arguments = {"max_steps": 40, "warmup_steps": 5, "learning_rate": 0.1}
    got = convert(arguments | {"lr_scheduler_type": kind, "lr_scheduler_kwargs": json.dumps(extra)})
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    [theirs] = transformers.get_scheduler(kind, optimizer, 5, 40, dict(extra)).lr_lambdas
    ours = [lr_factor(update, steps=40, **got.train["schedule"]) for update in range(40)]
    assert ours == pytest.approx(list(map(theirs, range(40))))
    assert list(got.left) == ["warmup_steps"] * (kind == "constant")


def test_every_optim_is_carried_or_named(convert):
    names = pytest.importorskip("transformers.training_args").OptimizerNames
    for name in (each.value for each in names):
        got = convert({"optim": name})
        stands_in = got.axes["optimizer"].get("name") == "adamw" and name != "adamw_torch"
        assert ("optim" in got.left) == stands_in, name
        assert ("update" in got.axes) == (name.startswith("galore") and "layerwise" in name)


def test_galore_has_the_defaults_of_the_tool_that_it_comes_from(convert):
    def galore(config):
        chosen = convert(config).axes["optimizer"]
        return [chosen[key] for key in ("name", "rank", "update_proj_gap", "scale")]

    assert galore({"optim": "galore_adamw_8bit"}) == ["galore-adamw-8bit", 128, 200, 0.25]
    assert galore({"use_galore": True}) == ["galore-adamw", 128, 50, 1.0]
    assert galore({"galore_rank": 8, "optim": "adafactor"}) == ["galore-adafactor", 8, 50, 1.0]
    off = convert({"use_galore": False, "galore_rank": 8, "train_type": "full"})
    assert (off.axes["optimizer"]["name"], list(off.left)) == ("adamw-fused", ["galore_rank"])


def test_every_galore_key_is_carried(convert):
    options = {
        "rank": 4,
        "target_modules": ["q_proj"],
        "update_proj_gap": 7,
        "scale": 0.5,
        "proj_type": "left",
        "proj_quant": True,
        "proj_bits": 8,
        "proj_group_size": 64,
        "cos_threshold": 0.6,
        "gamma_proj": 3,
        "queue_size": 2,
    }
    switches = {"quantization": True, "optim_per_parameter": True}
    config = {f"galore_{key}": value for key, value in (options | switches).items()}
    got = convert(
        config
        | {"model": "some-org/some-model", "max_grad_norm": 0, "gradient_accumulation_steps": 1}
    )
    assert got.axes["optimizer"].items() >= {"name": "q-galore", **options}.items()
    assert (got.axes["update"], got.left) == ({"name": "in-backward"}, {})
    assert got.workload == {"name": "hf", "model": "some-org/some-model"}
    assert "galore_target_modules" in convert(config).left


def test_the_stand_in_has_the_modules_that_are_kept_for_it():
    from support.trials import cell

    from optlab.worker.train.build import make_workload

    model = make_workload(cell(STAND_IN).workload, 0).model
    parts = {part for name, _ in model.named_modules() for part in name.split(".")}
    assert parts >= set(STAND_IN_MODULES)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"torch_compile": True}, {"name": "inductor"}),
        ({"torch_compile_mode": "max-autotune"}, {"name": "inductor", "mode": "max-autotune"}),
        ({"torch_compile_backend": "aot_eager"}, {"name": "aot-eager"}),
        ({"torch_compile_backend": "openxla"}, {"name": "openxla"}),
        ({"torch_compile": False}, None),
    ],
)
def test_compile(convert, config, expected):
    got = convert(config)
    assert (got.axes.get("compile"), got.left) == (expected, {})


def test_a_named_deepspeed_file_takes_its_auto_values_from_the_arguments(convert, tmp_path):
    auto = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
    warmup = dict.fromkeys(("warmup_max_lr", "warmup_num_steps"), "auto")
    config = {
        "optimizer": {"type": "AdamW", "params": auto},
        "scheduler": {"type": "WarmupLR", "params": warmup},
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "zero_optimization": {"stage": 3},
        "gradient_clipping": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "wall_clock_breakdown": False,
    }
    (tmp_path / "zero.json").write_text(json.dumps(config))
    got = convert(
        "torchrun --nproc_per_node 4 train.py --deepspeed zero.json --bf16 --learning_rate 2e-5 "
        "--adam_beta2 0.9 --weight_decay 0.2 --warmup_steps 30 --max_grad_norm 0.3 "
        "--per_device_train_batch_size 3 --gradient_accumulation_steps 5"
    )
    adam = {"lr": 2e-5, "weight_decay": 0.2, "betas": [0.9, 0.9], "eps": 1e-8}
    vectors = {"vectors": {"weight_decay": 0.2}}
    assert got.axes["optimizer"] == {"name": "adamw", **adam, "param_groups": vectors}
    assert got.axes["precision"] == {"name": "bf16-master"}
    assert (got.axes["parallel"]["ranks"], got.axes["parallel"]["stage"]) == (4, 3)
    assert [got.train[key] for key in ("batch_size", "accumulation", "clip")] == [3, 5, 0.3]
    assert got.train["schedule"] == {"name": "constant", "warmup": 30}
    assert list(got.left) == ["wall_clock_breakdown"]


def test_swift_adds_lora_unless_told_otherwise(convert):
    got = convert("NPROC_PER_NODE=2 swift sft --lora_rank 16 --deepspeed zero2_offload")
    assert got.axes["adapter"] == {"name": "lora", "rank": 16, "alpha": 32, "dropout": 0.05}
    assert got.axes["optimizer"]["lr"] == 1e-4
    engine = {"name": "deepspeed", "ranks": 2, "stage": 2, "offload": "optimizer"}
    assert got.axes["parallel"] == engine
