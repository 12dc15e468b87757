"""Which tensors Muon takes and how it cuts them, and plain `muon` on filters and experts."""

import copy

import pytest
import torch
from support.muon import Mixed, fit
from torch import nn

from optlab.optim import CompactMuon, create
from optlab.optim.matrices import find_layouts
from optlab.optim.muon import MuonWithAdamW
from optlab.optim.regrouping import _earlier_groups

SIZE = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
GQA = {"num_key_value_heads": 2, "intermediate_size": 24}
MOE = {**GQA, "num_local_experts": 3, "head_dim": 8}


def hub_model(kind, **options):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SIZE, **options, pad_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def test_it_says_what_it_does_with_each_tensor():
    model = Mixed()
    found = CompactMuon(model).describe()
    assert list(found) == [name for name, _ in model.named_parameters()]
    assert {name: text for name, text in found.items() if text != "AdamW"} == {
        "conv.weight": "Muon on 7 x 20, flattened",
        "qkv.weight": "Muon on 7 x 7 + 7 x 7 + 7 x 7",
        "gate.weight": "Muon on 1 x 21",
        "down.weight": "Muon on 9 x 21",
        "experts.gate_up_proj": "Muon on 5 x 9 + 5 x 9, for each of 3",
    }


def test_stems_depthwise_filters_and_tokens_get_adamw():
    model = nn.ModuleDict(
        {
            "stem": nn.Conv2d(3, 8, 3),
            "depthwise": nn.Conv2d(8, 8, 3, groups=8),
            "conv": nn.Conv1d(8, 8, 3),
            "attention": nn.MultiheadAttention(8, 2, add_bias_kv=True),
            "head": nn.Linear(8, 2),
        }
    )
    model.cls_token = nn.Parameter(torch.zeros(1, 1, 8))
    assert {
        name: text for name, text in CompactMuon(model).describe().items() if "Muon" in text
    } == {
        "conv.weight": "Muon on 8 x 24, flattened",
        "attention.in_proj_weight": "Muon on 8 x 8 + 8 x 8 + 8 x 8",
        "attention.out_proj.weight": "Muon on 8 x 8",
    }


@pytest.mark.parametrize(
    ("kind", "options", "name", "outputs"),
    [
        ("gpt2", {}, "c_attn", [32, 32, 32]),
        ("phi3", GQA, "qkv_proj", [32, 16, 16]),
        ("gpt_neox", {"intermediate_size": 8}, "query_key_value", [32, 32, 32]),
        ("bloom", {}, "query_key_value", [32, 32, 32]),
        ("falcon", {}, "query_key_value", [32, 8, 8]),
        (
            "falcon",
            {"new_decoder_architecture": True, "num_kv_heads": 2},
            "query_key_value",
            [32, 16, 16],
        ),
        ("gpt_bigcode", {}, "c_attn", [32, 8, 8]),
        ("gpt_bigcode", {"multi_query": False}, "c_attn", [32, 32, 32]),
        ("codegen", {"rotary_dim": 4}, "qkv_proj", [32, 32, 32]),
    ],
)
def test_the_parts_of_a_fused_qkv_are_the_model_s_own(kind, options, name, outputs):
    """A single token attends only to itself, so the values' rows alone get a gradient."""
    model = hub_model(kind, **options).eval()
    (param,) = (p for n, p in model.named_parameters() if n.endswith(f"{name}.weight"))
    layout = find_layouts(model)[param]
    assert layout.outputs(param.shape) == outputs
    model(torch.tensor([[7]])).logits.square().sum().backward()
    shares = sorted((part != 0).float().mean().item() for part in layout.parts(param.grad))
    assert shares == [0, 0, 1]


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("gpt2", {}, {"c_fc.weight": "Muon on 128 x 32, transposed", "wte.weight": "AdamW"}),
        (
            "phi3",
            GQA,
            {"gate_up_proj.weight": "Muon on 24 x 32 + 24 x 32", "lm_head.weight": "AdamW"},
        ),
        (
            "mixtral",
            MOE,
            {
                "gate_up_proj": "Muon on 24 x 32 + 24 x 32, for each of 3",
                "down_proj": "Muon on 32 x 24, for each of 3",
            },
        ),
        (
            "gpt_oss",
            MOE,
            {
                "gate_up_proj": "Muon on 24 x 32 + 24 x 32, for each of 3, transposed, interleaved",
                "gate_up_proj_bias": "AdamW",
            },
        ),
        (
            "llama4_text",
            MOE | {"intermediate_size_mlp": 8},
            {"experts.down_proj": "Muon on 32 x 24, for each of 3, transposed"},
        ),
    ],
)
def test_transformers_layers(kind, options, expected):
    found = CompactMuon(hub_model(kind, **options)).describe()
    for ending, text in expected.items():
        assert [found[name] for name in found if name.endswith(ending)] == [text]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_plain_muon_is_torch_s_on_flattened_filters_and_on_each_expert(memory_format):
    model = Mixed().to(memory_format=memory_format)
    optimizer = create("muon", model, lr=0.1)

    def matrices(of):
        return [of(model.conv.weight).flatten(1), *of(model.experts.gate_up_proj)]

    copies = [nn.Parameter(each.clone()) for each in matrices(torch.detach)]
    expected = torch.optim.Muon(copies, lr=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        fit(model, optimizer, 1)
        for param, grad in zip(copies, matrices(lambda p: p.grad), strict=True):
            param.grad = grad
        expected.step()
    assert all(map(torch.equal, matrices(torch.detach), copies))


def test_plain_muon_keeps_a_bf16_momentum_without_nesterov():
    param = nn.Parameter(torch.zeros(8, 6, dtype=torch.bfloat16))
    optimizer = create("muon", [{"params": [param]}], nesterov=False, momentum=0.5)
    param.grad = torch.ones_like(param)
    for expected in (0.5, 0.75, 0.875):
        optimizer.step()
        assert optimizer.state[param]["momentum_buffer"].unique().tolist() == [expected]
    assert (param < 0).all()


def test_plain_muon_goes_on_from_a_state_with_filters_and_experts_under_adamw():
    model = Mixed()
    muon, decayed, undecayed = _earlier_groups(model)
    assert any(param.ndim == 4 for param in decayed)
    earlier = MuonWithAdamW(
        [
            {"params": muon, "use_muon": True},
            {"params": decayed, "use_muon": False},
            {"params": undecayed, "use_muon": False, "weight_decay": 0.0},
        ]
    )
    fit(model, earlier, 2)
    resumed = copy.deepcopy(model)
    optimizer = create("muon", resumed)
    with pytest.warns(UserWarning, match="continues with those groups"):
        optimizer.load_state_dict(copy.deepcopy(earlier.state_dict()))
    assert torch.equal(fit(resumed, optimizer, 2), fit(model, earlier, 2))
