import math

import pytest
import torch
from support.wrapped import through_a_file

from optlab.optim import DynamicLossScaler


def scales(scaler, events):
    seen = []
    for event in events:
        scaler.update(overflow=event == "X")
        seen.append(scaler.loss_scale)
    return seen


# What fairseq 0.12.2's scaler gives; o is a clean step and X an overflow.
@pytest.mark.parametrize(
    ("options", "events", "expected"),
    [
        ({"init_scale": 8, "scale_window": 3}, "ooooXooo", [8, 8, 16, 16, 8, 8, 8, 16]),
        ({"init_scale": 8, "scale_window": 100, "tolerance": 0.25}, "oooooooXXX", [8] * 9 + [4]),
        ({"init_scale": 4, "min_loss_scale": 1, "threshold": 2}, "XXXX", [2, 2, 2, 2]),
    ],
)
def test_sequences_match_fairseq_and_survive_a_resume_anywhere(options, events, expected):
    for cut in range(len(events) + 1):
        first, second = DynamicLossScaler(**options), DynamicLossScaler(**options)
        before = scales(first, events[:cut])
        second.load_state_dict(through_a_file(first.state_dict()))
        assert before + scales(second, events[cut:]) == expected


@pytest.mark.parametrize(
    ("options", "survived", "left"),
    [({"init_scale": 4, "min_loss_scale": 1}, 1, 2), ({"init_scale": 128}, 20, 2**-13)],
)
def test_reaching_the_minimum_is_fatal_and_keeps_the_scale(options, survived, left):
    scaler = DynamicLossScaler(**options)
    scales(scaler, "X" * survived)
    for _ in range(2):
        with pytest.raises(FloatingPointError, match="min_loss_scale"):
            scaler.update(overflow=True)
        assert (scaler.loss_scale, scaler.attempts) == (left, survived)


def test_a_forgiven_overflow_restarts_the_window():
    scaler = DynamicLossScaler(8, 3, tolerance=0.9)
    assert scales(scaler, "ooXooo") == [8, 8, 8, 8, 8, 16]


def test_the_default_window_follows_world_size_and_accumulation():
    assert DynamicLossScaler().scale_window == 16384
    assert DynamicLossScaler(world_size=8, accumulation=3).scale_window == 682
    assert DynamicLossScaler(world_size=4096, accumulation=8).scale_window == 1


@pytest.mark.parametrize("norm", [math.inf, torch.tensor(math.nan)])
def test_check_overflow_raises_and_backs_off(norm):
    scaler = DynamicLossScaler(8)
    scaler.check_overflow(3.0)
    with pytest.raises(OverflowError):
        scaler.check_overflow(norm)
    assert scaler.loss_scale == 4


def test_scaling_a_half_loss_does_not_overflow():
    assert DynamicLossScaler().scale(torch.tensor(4.0).half()).item() == 2**17


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("init_scale", 0),
        ("init_scale", math.nan),
        ("init_scale", "128"),
        ("scale_window", 0),
        ("scale_window", 1.5),
        ("tolerance", 1.5),
        ("threshold", -1),
        ("min_loss_scale", 2**20),
        ("scale_factor", 1),
        ("world_size", 0),
        ("accumulation", 0),
    ],
)
def test_invalid_options_are_named(name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        DynamicLossScaler(**{name: value})


def test_foreign_and_newer_states_are_refused():
    scaler = DynamicLossScaler()
    with pytest.raises(ValueError, match="newer"):
        scaler.load_state_dict(scaler.state_dict() | {"version": 2})
    with pytest.raises(ValueError, match="lacks loss_scale"):
        scaler.load_state_dict(torch.amp.GradScaler("cpu").state_dict())
