import copy

import bitsandbytes as bnb
import pytest
import torch
from support.tiny_models import fit, lm_loss, relative_error, tied_lm, tokens
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import optlab.nn as onn


def test_trainable_int8_learns_with_gradients_that_are_zeroed_in_place():
    model = tied_lm()
    model.embed.weight.requires_grad_(False)
    onn.replace_linear(model, "int8", exclude="head")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith(("up.weight", "down.weight")))
    losses = fit(model, steps=20)
    assert losses[-1] < losses[0] - 1


@pytest.mark.parametrize("grad", [False, True])
def test_trainable_int8_evaluates_the_current_weight(grad):
    layer, x = onn.convert_linear(nn.Linear(32, 32, bias=False), "int8"), torch.randn(4, 32)
    before = layer(x)
    layer.weight.data.neg_()
    with torch.set_grad_enabled(grad):
        assert relative_error(layer.eval()(x), -before) < 0.03


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("trainable", [False, True])
def test_int8_evaluates_under_autocast(trainable, dtype):
    plain, x = nn.Linear(32, 64), torch.randn(30, 32)
    layer = onn.convert_linear(plain, "int8", trainable=trainable)
    with torch.no_grad(), torch.autocast("cpu", dtype):
        output = layer(x)
    assert output.dtype == dtype
    assert relative_error(output.float(), plain(x)) < 0.02


@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_frozen_layers_match_the_librarys_own(kind):
    plain, x = nn.Linear(64, 48).requires_grad_(False), torch.randn(6, 64, requires_grad=True)
    if kind == "int8":
        theirs = bnb.nn.Linear8bitLt(64, 48, has_fp16_weights=False)
    else:
        theirs = bnb.nn.Linear4bit(64, 48, quant_type="nf4")
    theirs.load_state_dict(plain.state_dict())
    ours = onn.convert_linear(plain, kind)
    assert torch.equal(ours(x), theirs.to("cpu")(x))
    assert ours.weight.nbytes == {"int8": 64 * 48, "nf4": 64 * 48 // 2}[kind]


def test_frozen_int8_does_not_hold_its_input():
    layer = onn.convert_linear(nn.Linear(8, 8), "int8", trainable=False)
    leaf = torch.randn(2, 8, requires_grad=True)
    x = leaf + 1
    storage, out = StorageWeakRef(x.untyped_storage()), layer(x)
    del x
    assert storage.expired()
    out.sum().backward()
    assert leaf.grad.abs().sum() > 0


def test_nf4_still_trains_after_an_evaluation():
    layer = onn.convert_linear(nn.Linear(64, 64), "nf4")
    layer.support_avx512bf16_for_cpu = True
    with torch.no_grad():
        layer.eval()(torch.randn(2, 64))
    x = torch.randn(2, 64, requires_grad=True)
    layer.train()(x).sum().backward()
    assert x.grad.abs().sum() > 0


def state_dtypes(model):
    optimizer = bnb.optim.AdamW8bit(model.parameters(), min_8bit_size=1024)
    lm_loss(model).backward()
    optimizer.step()
    return [optimizer.state[m.weight]["state1"].dtype for m in (model.embed, model.blocks[0].up)]


def test_bnb_embedding_keeps_32_bit_state_for_its_own_weight_only():
    model = tied_lm()
    expected = model(tokens())
    onn.replace_embedding(model, "bnb-embedding")
    assert isinstance(model.embed, bnb.nn.Embedding)
    assert torch.equal(model(tokens()), expected)
    assert state_dtypes(model) == [torch.float32, torch.uint8]
    assert state_dtypes(copy.deepcopy(model)) == [torch.float32, torch.uint8]
    assert state_dtypes(tied_lm()) == [torch.uint8, torch.uint8]


def test_stable_embedding_normalises_in_the_weights_dtype():
    plain = nn.Embedding(9, 64, padding_idx=2, dtype=torch.bfloat16)
    layer = onn.convert_embedding(plain, "bnb-embedding", stable=True)
    out = layer(torch.tensor([1, 3]))
    assert (layer.weight, layer.padding_idx) == (plain.weight, 2)
    expected = nn.functional.layer_norm(plain.weight[[1, 3]], (64,))
    assert torch.equal(out, expected)


def test_sparse_embeddings_are_skipped():
    model = nn.Sequential(nn.Embedding(4, 4, sparse=True))
    assert "sparse" in onn.replace_embedding(model, "bnb-embedding").skipped["0"]
