import pytest
import torch
from support.tiny_models import Block, hf_gpt2, hf_t5, tied_lm
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import optlab.nn as onn


def test_hugging_face_blocks_and_heads():
    gpt2, t5 = hf_gpt2(), hf_t5()
    assert onn.find_blocks(gpt2) == list(gpt2.transformer.h)
    assert onn.find_blocks(t5) == [*t5.encoder.block, *t5.decoder.block]
    assert onn.find_head(gpt2) == onn.find_head(t5) == "lm_head"


def test_a_single_block_in_a_list_counts():
    model = tied_lm(depth=1)
    assert onn.find_blocks(model) == [model.blocks[0]]
    assert onn.find_head(model) == "head"


def test_repeats_in_a_sequential_or_as_attributes():
    first, second = Block(4, 0), Block(4, 0)
    stem = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    assert onn.find_blocks(nn.Sequential(stem, first, second, first)) == [first, second]
    model = nn.Module()
    model.one, model.two = first, second
    assert onn.find_blocks(model) == [first, second]


def test_single_layers_are_not_blocks_even_with_adapters():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    assert onn.find_blocks(model) == []
    onn.add_lora(model)
    assert onn.find_blocks(model) == []


def linear(inputs=4, outputs=4):
    return nn.Linear(inputs, outputs, bias=False)


def roles(model):
    names = {id(param): name for name, param in model.named_parameters()}
    return {role: [names[id(p)] for p in found] for role, found in onn.find_roles(model).items()}


def two_layers():
    return nn.Sequential(linear(), nn.ReLU(), linear(4, 2))


@pytest.mark.parametrize(
    ("parts", "heads"),
    [
        ({"fc": linear(4, 2), "body": linear()}, ["fc"]),
        ({"conv": nn.Conv1d(4, 4, 1), "fc": linear(4, 2)}, ["fc"]),
        ({"fc": linear(), "last": linear(4, 2)}, []),
        ({"fc": linear(), "output": linear(4, 2)}, ["output"]),
        ({"body": linear(), "fc": two_layers()}, ["fc"]),
        ({"body": two_layers(), "head": two_layers()}, ["head"]),
        ({"conv": nn.Conv1d(4, 4, 1), "classifier": two_layers()}, ["classifier.2"]),
        ({"body": linear(), "value_head": linear(), "head": linear()}, ["value_head", "head"]),
        ({"body": linear(), "head": nn.Identity()}, []),
    ],
)
def test_heads(parts, heads):
    assert onn.find_heads(nn.ModuleDict(parts)) == heads


def test_a_tied_weight_is_both_embeddings_and_head():
    parts = {"embed": nn.Embedding(8, 4), "body": nn.Linear(4, 4), "head": nn.Linear(4, 8)}
    model = nn.ModuleDict(parts | {"norm": nn.LayerNorm((2, 4), bias=False)})
    model.head.weight = model.embed.weight
    model.pos_embed = nn.Parameter(torch.zeros(3, 4))
    assert roles(model) == {
        "embeddings": ["pos_embed", "embed.weight"],
        "head": ["embed.weight", "head.bias"],
        "matrices": ["body.weight"],
        "vectors": ["body.bias", "head.bias", "norm.weight"],
    }


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, checkpoint_wrapper])
def test_a_declared_head_is_found_under_wrappers(wrap):
    model = nn.ModuleDict({"body": linear(), "logits": linear()})
    model.get_output_embeddings = lambda: model.logits
    wrapped = wrap(model)
    assert wrapped.get_submodule(onn.find_head(wrapped)) is model.logits


@pytest.mark.parametrize("how", ["target_modules", "modules_to_save"])
def test_what_peft_adds_has_the_role_of_its_layer(how):
    peft = pytest.importorskip("peft")
    parts = {"embed": nn.Embedding(8, 4), "body": linear(), "fc": linear(4, 8)}
    config = {"target_modules": ["body"]}
    config[how] = [*config.get(how, ()), "embed", "fc"]
    model = peft.get_peft_model(nn.ModuleDict(parts), peft.LoraConfig(**config))
    for role, part in {"embeddings": "embed", "matrices": "body", "head": "fc"}.items():
        assert roles(model)[role] == [n for n, _ in model.named_parameters() if f".{part}." in n]


def test_lora_spares_a_head_of_several_layers():
    model = nn.ModuleDict({"body": linear(), "classifier": two_layers()})
    assert onn.add_lora(model).replaced == ("body",)
