import re
from collections import OrderedDict

import pytest
import torch
from support.galore import small_model
from torch import nn

from optlab.optim.galore import galore_param_groups


def named(**children):
    return nn.Sequential(OrderedDict(children))


def language_model():
    block = named(
        norm=nn.LayerNorm(8),
        attn=named(q_proj=nn.Linear(8, 8), q_proj_b=nn.Linear(8, 8)),
        mlp=named(up=nn.Linear(8, 16), down=nn.Linear(16, 8)),
    )
    return named(embed=nn.Embedding(10, 8), blocks=nn.Sequential(block), head=nn.Linear(8, 10))


def names(model, group):
    chosen = set(map(id, group["params"]))
    return [name for name, param in model.named_parameters() if id(param) in chosen]


def projected(model, targets=None):
    groups = galore_param_groups(model, 2, targets)
    trainable = [id(param) for param in model.parameters() if param.requires_grad]
    assert sorted(id(param) for group in groups for param in group["params"]) == sorted(trainable)
    return [name.removesuffix(".weight") for name in names(model, groups[0])]


ATTN = ["blocks.0.attn.q_proj", "blocks.0.attn.q_proj_b"]
MLP = ["blocks.0.mlp.up", "blocks.0.mlp.down"]


def test_the_three_groups():
    model = language_model()
    low_rank, decay, no_decay = galore_param_groups(model, rank=4, scale=0.25, weight_decay=0.1)
    assert names(model, low_rank) == [f"{name}.weight" for name in ATTN + MLP]
    assert names(model, decay) == ["embed.weight", "head.weight"]
    assert all("norm" in name or "bias" in name for name in names(model, no_decay))
    assert (low_rank["rank"], low_rank["scale"]) == (4, 0.25)
    assert "rank" not in decay | no_decay
    assert [group["weight_decay"] for group in (low_rank, decay, no_decay)] == [0.1, 0.1, 0.0]


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (["attn"], ATTN),
        ("q_proj", ATTN[:1]),
        (["mlp.up", "embed"], ["embed", MLP[0]]),
        ("up|down", MLP),
        (r"blocks\.\d+\.mlp\..*", MLP),
        ([r".*.attn.*"], ATTN),
        (re.compile("(?i)HEAD"), ["head"]),
        (r"^(?!.*attn).*", ["embed", *MLP, "head"]),
        ("all-linear", ATTN + MLP),
    ],
)
def test_targets_cover_whole_name_parts(targets, expected):
    assert projected(language_model(), targets) == expected


@pytest.mark.parametrize("targets", [["att"], "proj", ["norm"], [], "nothing.*"])
def test_matching_nothing_is_an_error_that_lists_layers(targets):
    with pytest.raises(ValueError, match=r"target_modules=.* matches nothing.*blocks\.0\.attn"):
        projected(language_model(), targets)


def test_one_idle_entry_among_good_ones_is_named():
    with pytest.warns(UserWarning, match="match nothing.*'mpl'"):
        assert projected(language_model(), ["attn", "mpl"]) == ATTN


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": "*.attn"}, "target_modules has '\\*.attn', which is not a regular"),
        ({"target_modules": [3]}, "target_modules must hold names"),
        ({"rank": 0}, "rank must be"),
        ({"rank": None}, "rank must be"),
        ({"proj_type": "up"}, "proj_type must be"),
        ({"weight_group_size": 0}, "weight_group_size must be"),
        ({"gap": 5}, "no option gap"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        galore_param_groups(language_model(), **options)


def test_frozen_weights_are_left_out():
    model = language_model()
    model.blocks[0].attn.requires_grad_(False)
    assert projected(model) == MLP
    with pytest.raises(ValueError, match="only frozen weights"):
        projected(model, ["attn"])


def test_a_model_without_named_blocks_keeps_only_its_head_out():
    assert projected(small_model()) == ["0", "2"]


def test_a_model_that_is_called_mlp_keeps_its_head_out_also_when_wrapped():
    model = type("MLP", (nn.Sequential,), {})(*small_model())
    assert projected(named(module=model)) == ["module.0", "module.2"]


def test_a_head_that_is_called_mlp_head_is_no_mlp():
    model = language_model()
    model.add_module("mlp_head", nn.Linear(10, 2))
    assert projected(model) == ATTN + MLP


def test_a_convolutional_network_is_an_error_with_the_remedy():
    with pytest.raises(ValueError, match=r"target_modules \(fc\), or use another optimizer"):
        projected(named(conv=nn.Conv2d(1, 4, 3), fc=nn.Linear(4, 2)))


def test_parametrized_and_checkpointed_layers_keep_their_names():
    model = language_model()
    nn.utils.parametrize.register_parametrization(model.blocks[0].mlp.up, "weight", nn.Tanh())
    model.blocks[0] = named(_checkpoint_wrapped_module=model.blocks[0])
    (name,) = projected(model, "blocks.0.mlp.up")
    assert name.endswith("mlp.up.parametrizations.weight.original")


def test_torch_s_transformer_on_the_meta_device():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, device="meta")
    expected = ["self_attn.in_proj_weight", "self_attn.out_proj", "linear1", "linear2"]
    assert projected(layer) == expected
    assert projected(nn.TransformerEncoder(layer, 1)) == [f"layers.0.{name}" for name in expected]


@pytest.mark.parametrize(
    ("kind", "prefix", "count"),
    [
        ("GPT2LMHeadModel", "transformer.h.0.", 4),
        ("LlamaForCausalLM", "model.layers.0.", 7),
        ("OPTForCausalLM", "model.decoder.layers.0.", 6),
        ("BertForMaskedLM", "bert.encoder.layer.0.", 6),
        ("T5EncoderModel", "encoder.block.0.", 6),
    ],
)
def test_hugging_face_models(kind, prefix, count):
    cls = getattr(pytest.importorskip("transformers"), kind)
    with torch.device("meta"):
        model = cls(cls.config_class(num_hidden_layers=1))
    found = projected(model)
    assert len(found) == count
    assert all(name.startswith(prefix) for name in found)


def test_lora_matrices_are_projected_and_their_frozen_bases_are_not():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["up", "head"])
    found = projected(peft.get_peft_model(language_model(), config))
    assert found == [f"base_model.model.blocks.0.mlp.up.lora_{side}.default" for side in "AB"]
    config = peft.LoraConfig(r=4, target_modules=["2", "4"])
    found = projected(peft.get_peft_model(small_model(), config))
    assert found == [f"base_model.model.2.lora_{side}.default" for side in "AB"]
