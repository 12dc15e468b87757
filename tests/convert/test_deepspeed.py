import pytest

from optlab.errors import InputError

ZERO = {"zero_optimization": {"stage": 1}}


def test_deepspeeds_own_defaults_are_written_out(convert):
    got = convert(ZERO | {"optimizer": {"type": "AdamW"}, "fp16": {"enabled": True}})
    assert got.train["clip"] == 1.0
    assert got.axes["optimizer"] == {"name": "adamw", "lr": 1e-3, "weight_decay": 0.0}
    scaler = {"init_scale": 2**16, "scale_window": 1000, "min_loss_scale": 1}
    assert got.axes["precision"] == {"name": "fp16-master", **scaler}
    assert convert(ZERO | {"gradient_clipping": 0}).train["clip"] == 0


@pytest.mark.parametrize(
    ("total", "micro", "accumulation", "expected"),
    [
        (32, 4, 2, (4, 2, 4)),
        (32, 4, None, (4, 8, 1)),
        (32, "auto", 2, (16, 2, 1)),
        (32, None, None, (32, 1, 1)),
        ("auto", "auto", "auto", (8, 1, 1)),
    ],
)
def test_batch_sizes_multiply_to_the_total(convert, total, micro, accumulation, expected):
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    got = convert(dict(zip(keys, (total, micro, accumulation), strict=True)))
    sizes = got.train["batch_size"], got.train["accumulation"], got.axes["parallel"]["ranks"]
    assert (sizes, got.left) == (expected, {})


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("Adam", {}, "adamw"),
        ("ADAM", {"adam_w_mode": False}, "adam"),
        ("Adagrad", {}, "adagrad"),
        ("RAdam", {}, "torch.optim:RAdam"),
    ],
)
def test_optimizer_types(convert, kind, params, expected):
    got = convert({"optimizer": {"type": kind, "params": params}})
    assert (next(iter(got.axes["optimizer"].values())), got.left) == (expected, {})


def test_an_optimizer_that_we_lack_is_named(convert):
    got = convert({"optimizer": {"type": "Lamb", "params": {"max_coeff": 0.3}}})
    assert "no counterpart of Lamb, so adamw stands in" in got.left["optimizer.type"]
    assert "optimizer.params.max_coeff" in got.left


def test_warmup_decay_overrides_the_optimizers_lr(convert):
    got = convert(
        {
            "optimizer": {"type": "AdamW", "params": {"lr": 0.05}},
            "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 5000}},
        }
    )
    assert got.axes["optimizer"]["lr"] == 1e-3
    assert (got.train["steps"], got.train["schedule"]) == (5000, {"name": "linear", "warmup": 1000})
    assert "overrides the optimizer's lr" in got.notes


@pytest.mark.parametrize(
    ("stage", "device", "offload", "left"),
    [(3, "cpu", "both", 0), (2, "cpu", "optimizer", 1), (0, "cpu", None, 2), (3, "nvme", None, 2)],
)
def test_offload(convert, stage, device, offload, left):
    sections = dict.fromkeys(("offload_optimizer", "offload_param"), {"device": device})  # noqa: RUF024
    got = convert({"zero_optimization": {"stage": stage, **sections}})
    assert (got.axes["parallel"].get("offload"), len(got.left)) == (offload, left)


@pytest.mark.parametrize(
    ("dtype", "name"), [("bf16", "bf16-mixed"), ("torch.bfloat16", "bf16-mixed"), ("fp32", None)]
)
def test_autocast(convert, dtype, name):
    got = convert({"torch_autocast": {"enabled": True, "dtype": dtype}})
    assert got.axes.get("precision", {}).get("name") == name


def test_the_older_keys_for_offloading(convert):
    got = convert(
        {"zero_optimization": {"stage": 3, "cpu_offload_param": True, "sub_group_size": 0}}
    )
    assert (got.axes["parallel"]["offload"], got.left) == ("parameters", {})


def test_compression_becomes_qat(convert):
    def section(shared, params):
        groups = {"one": {"params": params, "modules": ["attention.self"]}, "two": {}}
        return {"shared_parameters": {"enabled": True, **shared}, "different_groups": groups}

    shared = {"rounding": "stochastic", "schedule_offset": 500, "quantization_type": "asymmetric"}
    compression = {
        "weight_quantization": section(shared, {"start_bits": 8, "target_bits": 4}),
        "activation_quantization": section({}, {"bits": 6}),
    }
    got = convert({"compression_training": compression})
    options = {"bits": 4, "activation_bits": 6, "rounding": "stochastic", "start_step": 500}
    assert got.axes["layers"] == {"name": "qat-int8", **options}
    assert got.train["steps"] > 500
    last_parts = {key.rpartition(".")[2] for key in got.left}
    assert last_parts == {"quantization_type", "start_bits", "modules", "two"}
    compression["weight_quantization"]["shared_parameters"]["enabled"] = False
    assert "layers" not in convert({"compression_training": compression}).axes


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_optimization": {"stage": 4}}, r"config.json:3: zero_optimization.stage: must be"),
        ({"train_batch_size": 10, "gradient_accumulation_steps": 4}, "not a multiple"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both enabled"),
        (ZERO | {"optimizer": [1]}, "optimizer: must be a mapping"),
    ],
)
def test_bad_values_are_named(convert, config, message):
    with pytest.raises(InputError, match=message):
        convert(config)
