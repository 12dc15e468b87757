from support.tiny_models import Block, hf_gpt2, hf_t5, tied_lm
from torch import nn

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
