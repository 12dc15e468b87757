import numpy as np
import pytest

FP32 = {"trainer": {"weight_dtype": "float32"}}


@pytest.mark.parametrize(
    ("written", "switches", "optimizer", "layers", "left"),
    [
        ("ADAMW", {}, "adamw", None, []),
        ("Prodigy", {}, "prodigy", None, []),
        ("AdamW", {"bitsandbytes": True}, "adamw-8bit", "int8", []),
        ("sgd", {"bitsandbytes": True, "embedding": True}, "sgd-8bit", "int8", ["embedding"]),
        ("Adam", {"bitsandbytes": True, "optimizers": False}, "adam", "int8", []),
        ("adamw", {"dadaptation": True}, "dadapt-adamw", None, []),
        ("Adagrad", {"bitnet": True, "injects": True}, "adagrad", "bitnet", ["injects"]),
        ("adamw", {"bitnet": True, "linear": False}, "adamw", None, ["bitnet"]),
    ],
)
def test_optimizations(convert, written, switches, optimizer, layers, left):
    got = convert(FP32 | {"hyperparameters": {"optimizer": written}, "optimizations": switches})
    assert got.axes["optimizer"]["name"] == optimizer
    assert got.axes.get("layers", {}).get("name") == layers
    assert list(got.left) == [f"optimizations.{key}" for key in left]


def test_the_older_bitsandbytes_section(convert):
    older = {
        "bitsandbytes": {"enabled": True, "injects": False, "linear": False, "embedding": True}
    }
    for config in (older, older | {"optimizations": {"unsloth": True, "fp8": False}}):
        got = convert(FP32 | config)
        assert (got.axes["optimizer"]["name"], got.left) == ("adamw-8bit", {})
        assert got.axes["layers"] == {"name": "bnb-embedding"}
    assert got.axes["checkpointing"] == {"name": "offload"}


@pytest.mark.parametrize(
    ("trainer", "precision"),
    [
        ({"weight_dtype": "bfloat16"}, "bf16-true"),
        ({"weight_dtype": "float16", "amp": True}, "fp16-mixed"),
        ({"weight_dtype": "bfloat16", "backend": "deepspeed"}, "bf16-master"),
        ({"backend": "deepspeed"}, "fp16-master"),
    ],
)
def test_precision(convert, trainer, precision):
    assert convert({"trainer": trainer}).axes["precision"]["name"] == precision


def test_the_generations_have_their_own_defaults(convert):
    late, early = (
        convert(FP32 | {key: {"linear": False}}) for key in ("optimizations", "bitsandbytes")
    )
    assert (late.train["clip"], late.train["steps"], "2025" in late.notes) == (1, 1_000_000, True)
    assert (early.train["clip"], early.train["steps"], "2024" in early.notes) == (
        100,
        100_000,
        True,
    )
    staged = convert(
        {"trainer": {"backend": "deepspeed", "deepspeed": {"zero_optimization_level": 2}}}
    )
    assert "offload" not in staged.axes["parallel"]


@pytest.mark.parametrize(
    ("hyper", "backend", "options", "warmup"),
    [
        ({}, "local", {"betas": [0.9, 0.96], "eps": 1e-7, "weight_decay": 0.01}, 0),
        ({"scheduler": "warmup"}, "local", {"lr": 0.3, "weight_decay": 0.01}, 7),
        ({"scheduler": "WarmupLR"}, "deepspeed", {"lr": 0.3, "weight_decay": 0}, 7),
        ({"torch_optimizer": True}, "deepspeed", {"eps": 1e-7}, 0),
        ({"optimizer": "Prodigy"}, "local", {"lr": 1, "d_coef": 0.3, "weight_decay": 0}, 0),
        (
            {"scheduler": "ScheduleFree"},
            "local",
            {"name": "schedulefree-adamw", "weight_decay": 0},
            7,
        ),
    ],
)
def test_the_optimizer_is_the_one_that_the_backend_builds(convert, hyper, backend, options, warmup):
    hyper = hyper | {"learning_rate": 0.3, "warmup_steps": 7}
    got = convert({"hyperparameters": hyper, "trainer": {"backend": backend}})
    assert got.axes["optimizer"].items() >= options.items()
    assert got.train["schedule"].get("warmup", 0) == warmup


def test_fp8(convert):
    assert convert({"optimizations": {"fp8": True}}).axes["precision"] == {"name": "fp8-te"}


def test_the_deepspeed_backend(convert):
    scheduler = {"scheduler_type": "OneCycle", "scheduler_params": {"cycle_max_lr": 0.01}}
    engine = {"zero_optimization_level": 2, "use_compression_training": True}
    config = {
        "hyperparameters": scheduler,
        "trainer": {"backend": "deepspeed", "deepspeed": engine},
    }
    got = convert(config)
    assert got.axes["parallel"] == {
        "name": "deepspeed",
        "ranks": 1,
        "stage": 2,
        "offload": "optimizer",
        "scheduler": {"type": "OneCycle", "params": {"cycle_max_lr": 0.01}},
    }
    assert (got.axes["layers"]["name"], got.left) == ("qat-int8", {})
    config["trainer"]["backend"] = "local"
    assert len(convert(config).left) == 4


def test_loading_switches_that_need_the_users_model_are_named(convert):
    switches = {"load_state_dict": True, "load_states": False, "restart_step_count": True}
    left = convert({"trainer": switches}).left
    assert list(left) == [f"trainer.{key}" for key in switches]
    assert all("train.init_from" in why for why in left.values())


def test_models(convert):
    first = {"tokens": 3, "len": 24, "dim": 200}
    got = convert({"models": {"_models": [first, {"dim": 8}]}})
    assert got.workload == {"name": "gpt", "size": "small", "width": 200, "heads": 2, "context": 24}
    assert list(got.left) == ["models._models.0.tokens", "models._models.1"]


def test_data_is_carried_where_the_stand_in_can_read_it(convert, tmp_path):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text("some words to learn\n" * 200)
    dataset = {"training": ["a.txt"], "validation": "b.txt", "workers": 3}
    got = convert(FP32 | {"dataset": dataset})
    assert (got.workload["val_data"], got.left) == (str(tmp_path / "b.txt"), {})
    assert got.train["workers"] == 3
    stored = FP32 | {"dataset": {"use_hdf5": True, "hdf5_name": "tokens.h5"}}
    assert "dataset.hdf5_name" in convert(stored).left
    with pytest.importorskip("h5py").File(tmp_path / "tokens.h5", "w") as file:
        file["tokens"] = np.arange(9000) % 50
    assert convert(stored).workload["data"] == str(tmp_path / "tokens.h5")
