import math

import pytest
import torch.nn.functional as F
from support.swapped_trials import failed_claims, ok, trial, verdict
from support.tiny_models import Block
from torch import nn

from optlab.nn import BitLinear, QATLinear, bnb_layers, surgery
from optlab.worker.treatments import layers

EMBEDDING = {"layers": "bnb-embedding", "optimizer": {"name": "adamw-8bit", "min_8bit_size": 1024}}
CELLS = [
    {"layers": "int8"},
    {"layers": "int8", "adapter": "lora"},
    {"layers": "nf4", "adapter": "lora"},
    {"layers": "bitnet"},
    {"layers": {"name": "qat-int8", "rounding": "stochastic"}},
    EMBEDDING,
]
OTHERS = [
    {},
    {"precision": "bf16-mixed"},
    {"precision": "bf16-true"},
    {"precision": "fp16-mixed", "train": {"steps": 8}},
    {"checkpointing": "recompute"},
]


@pytest.mark.parametrize("other", OTHERS, ids=str)
@pytest.mark.parametrize("axes", CELLS, ids=str)
def test_each_kind_trains_beside_other_techniques(axes, other):
    curve = ok(**axes, **other).curves["val_loss"].values
    assert curve[-1] < curve[0]
    assert curve[0] == pytest.approx(math.log(128), abs=0.1)  # untrained, on 128 tokens


def test_frozen_kinds_store_fewer_bytes_for_the_same_parameters():
    plain, int8, nf4 = (ok(layers=kind, adapter="lora").memory for kind in ("plain", "int8", "nf4"))
    values, outputs = 2 * 2 * 32 * 64, 2 * (64 + 32)
    assert plain.parameters == int8.parameters == nf4.parameters
    assert plain.weight_bytes - int8.weight_bytes == 3 * values - 4 * outputs
    assert nf4.weight_bytes < plain.weight_bytes - 2.5 * values


def test_the_head_stays_plain_unless_asked_for_and_a_tie_is_reported():
    assert ok(layers="bitnet").details["layers"]["skipped"] == {"head": "excluded"}
    assert "head" in ok(layers={"name": "bitnet", "head": True}).details["layers"]["replaced"]
    tied = ok(layers={"name": "nf4", "head": True}, adapter="lora")
    assert any("tied to embed.weight" in note for note in tied.notes)


def test_int8_training_on_a_cpu_is_marked_emulated():
    assert ok(layers="int8").emulated


def test_qat_is_the_plain_run_until_its_start_step():
    plain, late = ok(), ok(layers={"name": "qat-int8", "bits": 4, "start_step": 2})
    assert late.losses[:2] == plain.losses[:2]
    assert late.losses[2] != plain.losses[2]


@pytest.mark.parametrize(
    ("axes", "words"),
    [
        ({"layers": "nf4"}, "adapter: lora"),
        ({"layers": {"name": "int8", "trainable": False}}, "adapter: lora"),
        ({"layers": {"name": "int8", "trainable": True}, "adapter": "lora"}, "lora freezes"),
        ({"layers": "bitnet", "precision": "fp8-ao"}, "both replace"),
        ({"layers": "bnb-embedding"}, "bitsandbytes optimizer"),
        (EMBEDDING | {"optimizer": "galore-adamw-8bit"}, "does not read"),
        (EMBEDDING | {"precision": "bf16-master"}, "copies"),
        (EMBEDDING | {"adapter": "lora"}, "modules_to_save"),
    ],
    ids=str,
)
def test_plan_refuses(axes, words):
    found = verdict(**axes)
    assert found.status == "invalid"
    assert words in found.reason


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        ({"name": "bitnet", "include": "attn"}, "include: 'attn' matches no module"),
        ({"name": "bitnet", "exclude": "blocks"}, "no layer that it can take"),
        ({"name": "qat-int8", "start_step": 4}, "nothing would be quantized"),
    ],
)
def test_what_only_the_model_shows_is_invalid(choice, words):
    result = trial(layers=choice)
    assert result.status == "invalid"
    assert words in result.reason


def test_a_model_that_reads_the_weights_without_calling_the_layers_is_inactive(monkeypatch):
    def forward(self, x):
        return x + F.linear(F.linear(self.norm(x), self.up.weight), self.down.weight)

    monkeypatch.setattr(Block, "forward", forward)
    assert failed_claims(layers="bitnet") == "the model to call its bitnet layers"


@pytest.mark.parametrize(
    ("axes", "claims"),
    [
        (CELLS[0], "bitsandbytes' int8 operators"),
        (CELLS[1], "weights stored in 8 bits | bitsandbytes' int8 operators"),
        (CELLS[2], "weights stored in 4 bits | bitsandbytes' 4bit operators"),
        (EMBEDDING, "32-bit state for embeddings that would have had 8"),
    ],
)
def test_a_swap_that_leaves_plain_layers_is_inactive(monkeypatch, axes, claims):
    monkeypatch.setattr(surgery, "convert", lambda layer, converter: layer)
    assert failed_claims(**axes) == claims


def test_int8_layers_that_multiply_the_float_weight_are_inactive(monkeypatch):
    monkeypatch.setattr(bnb_layers.Int8Linear, "forward", nn.Linear.forward)
    assert failed_claims(layers="int8") == "bitsandbytes' int8 operators"


@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed"])
@pytest.mark.parametrize(
    ("kind", "layer", "method", "claim"),
    [
        ("bitnet", BitLinear, "quantized_weight", "ternary weights"),
        ("bitnet", BitLinear, "quantized_input", "activations on a grid"),
        ("qat-int8", QATLinear, "quantized_weight", "weights on a grid"),
        ("qat-int8", QATLinear, "quantized_input", "activations on a grid"),
    ],
)
def test_without_a_quantizer_it_is_inactive(monkeypatch, kind, layer, method, claim, precision):
    monkeypatch.setattr(layer, method, lambda self, x=None: self.weight if x is None else x)
    claims = failed_claims(layers=kind, precision=precision)
    assert claims.startswith(claim)
    assert "|" not in claims


def test_qat_that_never_starts_is_inactive(monkeypatch):
    monkeypatch.setattr(layers.FakeQuantized, "before_step", lambda self, step: None)
    assert failed_claims(layers={"name": "qat-int8", "start_step": 2}) == "quantization from step 2"


def test_an_embedding_too_small_for_8_bit_state_is_inactive():
    optimizer = {"name": "adamw-8bit", "min_8bit_size": 16384}
    claims = failed_claims(layers="bnb-embedding", optimizer=optimizer, shape={"width": 96})
    assert claims == "32-bit state for embeddings that would have had 8"


@pytest.mark.gpu
@pytest.mark.parametrize("axes", CELLS, ids=str)
def test_each_kind_trains_on_cuda(axes):
    assert not ok(device="cuda", **axes).emulated


@pytest.mark.parametrize("axes", [{"layers": "bitnet"}, {"optimizer": "muon"}], ids=str)
def test_an_output_layer_that_was_not_spared_is_noted(axes):
    unnamed = {"target": "support.toys:regression"}
    assert any("No output layer" in note for note in ok(workload=unnamed, **axes).notes)
    assert not any("No output layer" in note for note in ok(**axes).notes)
