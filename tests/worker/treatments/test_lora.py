import pytest
from support.swapped_trials import failed_claims, ok, trial, verdict
from support.tiny_models import Block

from optlab.worker.treatments import lora

CAST = {"adapter": {"name": "lora", "cast_frozen": True}, "precision": "bf16-mixed"}


def test_only_the_adapters_have_gradients_and_state():
    memory = ok(adapter={"name": "lora", "rank": 2}).memory
    assert memory.trainable_parameters == 4 * 2 * (32 + 64)
    assert memory.grad_bytes == 4 * memory.trainable_parameters
    assert memory.state_bytes == 8 * memory.trainable_parameters


def test_modules_to_save_are_left_unquantized_and_train():
    adapter = {"name": "lora", "rank": 2, "modules_to_save": ["blocks.1.down"]}
    result = ok(layers="nf4", adapter=adapter)
    assert "blocks.1.down" not in result.details["layers"]["replaced"]
    assert result.memory.trainable_parameters == 3 * 2 * (32 + 64) + 32 * 64


def test_qlora_does_not_switch_checkpointing_on():
    settings = {"layers": "nf4", "adapter": "lora", "shape": {"depth": 6}}
    plain, recomputed = ok(**settings), ok(checkpointing="recompute", **settings)
    assert recomputed.losses == plain.losses
    assert recomputed.memory.activation_bytes < plain.memory.activation_bytes / 2


def test_cast_frozen_halves_the_frozen_weights_but_for_norms():
    frozen = 128 * 32 + 2 * (2 * 32 * 64 + 64)
    saved = ok(**CAST | {"adapter": "lora"}).memory.weight_bytes - ok(**CAST).memory.weight_bytes
    assert saved == 2 * frozen


def test_cast_frozen_needs_a_mixed_precision():
    assert verdict(**CAST | {"precision": "bf16-true"}).status == "invalid"
    result = trial(**CAST | {"precision": "fp32"})
    assert (result.status, "bf16-mixed" in result.reason) == ("invalid", True)


def test_without_the_cast_it_is_inactive(monkeypatch):
    monkeypatch.setattr(lora, "cast_trainable", lambda model, dtype: model)
    assert "frozen ones in bfloat16" in failed_claims(**CAST)


def after_adding(monkeypatch, change):
    def add_lora(model, **options):
        report = real(model, **options)
        for name, parameter in model.named_parameters():
            change(name, parameter)
        return report

    real = lora.add_lora
    monkeypatch.setattr(lora, "add_lora", add_lora)


def test_a_base_that_trains_is_inactive(monkeypatch):
    after_adding(monkeypatch, lambda name, parameter: parameter.requires_grad_())
    assert failed_claims(adapter="lora") == "a frozen base"


def test_adapters_that_stay_at_zero_are_inactive(monkeypatch):
    after_adding(monkeypatch, lambda name, p: "lora_" in name and p.requires_grad_(False))
    adapter = {"name": "lora", "modules_to_save": "head"}
    assert failed_claims(adapter=adapter) == "adapters to move from their zero initialisation"


def test_adapters_that_are_never_called_are_inactive(monkeypatch):
    monkeypatch.setattr(Block, "forward", lambda self, x: x)
    adapter = {"name": "lora", "modules_to_save": "head"}
    assert "the model to call its adapters" in failed_claims(adapter=adapter)


def test_qlora_on_distilgpt2_learns_with_fewer_weight_bytes_than_lora(shakespeare):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except Exception as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    model = {"name": "hf", "model": "distilbert/distilgpt2", "data": "shakespeare", "context": 32}
    settings = {"workload": model, "adapter": "lora"}
    train = {"batch_size": 2, "eval_samples": 8}
    qlora = ok(layers="nf4", train=train | {"steps": 6}, **settings)
    plain = ok(train=train | {"steps": 1}, **settings)
    start, end = qlora.curves["val_loss"].values
    assert end < min(start, plain.curves["val_loss"].values[0]) - 0.1
    # 6 blocks of 12 x 768 x 768 weights go from 32 bits to 4 and their scales.
    assert plain.memory.weight_bytes - qlora.memory.weight_bytes > 3.45 * 6 * 12 * 768**2
