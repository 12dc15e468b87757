import pytest

SCALER = {
    "fp16_init_scale": 4,
    "fp16_scale_window": 256,
    "fp16_scale_tolerance": 0.1,
    "threshold_loss_scale": 0.5,
    "min_loss_scale": 0.001,
}
OURS = {"init_scale": 4, "scale_window": 256, "tolerance": 0.1, "threshold": 0.5}


@pytest.mark.parametrize(
    "config",
    [
        {"fp16": True, **SCALER, "update_freq": [4], "clip_norm": 0.1},
        {
            "common": {"fp16": True, **SCALER},
            "optimization": {"update_freq": [4], "clip_norm": 0.1},
        },
        " ".join(f"--{key.replace('_', '-')} {value}" for key, value in SCALER.items())
        + "\n--fp16\n--update-freq 4\n--clip-norm=0.1",
        "fairseq-hydra-train common.fp16=true +optimization.update_freq='[4]' "
        + "optimization.clip_norm=0.1 "
        + " ".join(f"common.{key}={value}" for key, value in SCALER.items()),
    ],
    ids=["flat", "sections", "options", "overrides"],
)
def test_every_form_gives_the_same_suite(convert, config):
    got = convert(config)
    expected = {"name": "fp16-master", **OURS, "min_loss_scale": 0.001, "flatten": True}
    assert (got.kind, got.axes["precision"], got.left) == ("fairseq", expected, {})
    assert (got.train["accumulation"], got.train["clip"]) == (4, 0.1)


@pytest.mark.parametrize(
    ("options", "expected", "left"),
    [
        (
            "--fp16 --fp16-no-flatten-grads",
            {"name": "fp16-master", "init_scale": 128, "flatten": False},
            [],
        ),
        ("--memory-efficient-fp16", {"name": "fp16-lean", "init_scale": 128}, []),
        ("--bf16 --fp16-init-scale 4", {"name": "bf16-master"}, ["fp16_init_scale"]),
        ("--memory-efficient-bf16", {"name": "bf16-master"}, ["memory_efficient_bf16"]),
        (
            "--amp --fp16-init-scale 4 --amp-init-scale 2",
            {"name": "fp16-mixed", "init_scale": 4},
            ["amp_init_scale"],
        ),
        ("--amp", {"name": "fp16-mixed", "init_scale": 128}, []),
    ],
)
def test_precision(convert, options, expected, left):
    got = convert(f"fairseq-train data {options}")
    assert (got.axes["precision"], list(got.left)) == (expected, left)


def test_biases_and_norms_decay_too(convert):
    got = convert("fairseq-train data --optimizer adam --weight-decay 0.3 --max-epoch 2 --fp16")
    assert got.axes["optimizer"]["param_groups"] == {"vectors": {"weight_decay": 0.3}}
    assert got.train["epochs"] == 2


def test_what_stands_in_is_said(convert):
    got = convert(
        "fairseq-train --optimizer nag --lr-scheduler inverse_sqrt --update-freq 2 8 --seed 3"
    )
    assert list(got.left) == ["optimizer", "lr_scheduler", "update_freq"]
    assert (got.train["accumulation"], got.train["schedule"]["warmup"]) == (2, 4000)


def test_hydras_components(convert):
    got = convert(
        {
            "optimization": {"lr": [0.002], "max_update": 90},
            "optimizer": {"_name": "adam", "adam_betas": "(0.8,0.9)", "adam_eps": 1e-6},
            "lr_scheduler": {"_name": "cosine", "min_lr": 0.0005, "warmup_updates": 9},
            "dataset": {"batch_size": "${task.size}"},
        }
    )
    adam = {"lr": 0.002, "weight_decay": 0.0, "eps": 1e-6, "betas": [0.8, 0.9]}
    assert got.axes["optimizer"] == {"name": "adamw", **adam}
    assert got.train["schedule"] == {
        "name": "cosine",
        "warmup": 9,
        "min_ratio": 0.25,
        "from_zero": True,
    }
    assert list(got.left) == ["dataset.batch_size"]
