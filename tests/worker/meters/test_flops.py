import pytest
import torch
from support.timed import fake_clock, spend
from support.trials import GPT, trial
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from optlab.worker.meters.flops import FlopCount
from optlab.worker.meters.throughput import matmul_flops_per_second

CPU = torch.device("cpu")
TRAIN = {"steps": 3, "eval_samples": 1}
TOKENS, WIDTH, CONTEXT, VOCAB = 4 * 32, 64, 32, 128
BLOCK, HEAD, ATTENTION = 12 * WIDTH**2, WIDTH * VOCAB, 2 * CONTEXT * WIDTH
"""Multiply-adds for each token."""
ONE_BLOCK = GPT | {"depth": 1, "vocab": VOCAB}


def flops(train=TRAIN, measure=None, **axes):
    result = trial(ONE_BLOCK, train, measure, **axes)
    assert result.timing, result.reason
    return result.timing.flops_per_step


@pytest.mark.parametrize(
    "axes",
    [
        {},
        {"precision": "bf16-mixed"},
        {"checkpointing": "recompute"},
        {"layers": "bitnet"},
        {"cross_entropy": "chunked"},
    ],
    ids=str,
)
def test_a_gpt_costs_six_operations_for_each_multiply_add_whatever_the_technique(axes):
    assert flops(**axes) == pytest.approx(6 * TOKENS * (BLOCK + ATTENTION + HEAD))


def test_accumulation_adds_up_and_inference_has_no_backward_pass():
    once = 2 * TOKENS * (BLOCK + ATTENTION + HEAD)
    assert flops(TRAIN | {"accumulation": 3}) == pytest.approx(9 * once)
    assert flops(measure="inference") == pytest.approx(once)


def test_quantizing_a_frozen_model_changes_no_count():
    lora = flops(adapter="lora")
    assert flops(adapter="lora", layers="nf4") == flops(adapter="lora", layers="int8") == lora
    assert 0.55 < lora / flops() < 0.9


@pytest.mark.parametrize("frozen", [False, True])
def test_the_count_agrees_with_torchs_over_both_passes(frozen):
    layers = [nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 3, stride=2), nn.ConvTranspose2d(4, 2, 2, 2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 5))
    model[1].requires_grad_(not frozen)
    images, count = torch.randn(2, 3, 9, 9), FlopCount(model, backward=True)
    with count.counting():
        model(images)
    with FlopCounterMode(display=False) as theirs:
        model(images).sum().backward()
    assert count.flops == theirs.get_total_flops()


def test_a_reentrant_checkpoint_has_a_backward_pass_and_a_teacher_has_none():
    model, inputs = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.ones(8).requires_grad_()
    count, once = FlopCount(model, backward=True), 2 * 2 * 64
    with count.counting():
        checkpoint(model, inputs, use_reentrant=True)
    assert count.flops == 3 * once
    with count.counting(), torch.no_grad():
        model(inputs)
    assert count.flops == 4 * once


def test_a_recurrent_layer_counts_both_of_its_matrices():
    model = nn.LSTM(8, 16)
    count = FlopCount(model, backward=False)
    with count.counting():
        model(torch.randn(5, 3, 8))
    assert count.flops == 2 * 5 * 3 * 4 * 16 * (8 + 16)


def test_the_matmul_peak_is_the_best_rate_and_draws_no_random_numbers(monkeypatch):
    seconds, sides = iter([9, 4, 2, 3]), []

    def multiply(left, right, out):
        sides.append(len(left))
        spend(next(seconds))

    monkeypatch.setattr(torch, "mm", multiply)
    state = torch.get_rng_state()
    with fake_clock():
        rate = matmul_flops_per_second(CPU, torch.float32)
    assert rate == pytest.approx(2 * sides[0] ** 3 / 2)
    assert torch.equal(state, torch.get_rng_state())


def test_the_peak_is_measured_only_in_memory_that_a_step_has_freed():
    def peak(batch_size):
        train = TRAIN | {"batch_size": batch_size, "threads": 1}
        return trial(ONE_BLOCK, train).timing.matmul_flops_per_second

    threads = torch.get_num_threads()
    try:
        assert peak(1) is None
        assert peak(32) > 0
    finally:
        torch.set_num_threads(threads)
