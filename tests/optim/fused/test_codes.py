import pytest
import torch

from optlab.optim.fused import codes, rounding

BLOCKS = 2048


def draws(step=1):
    return rounding.block_draws(7, step, torch.arange(BLOCKS))


def round_trip(kind, row, bits):
    """One block, stored many times with different dithers."""
    x = row.expand(BLOCKS, 128).contiguous()
    if kind == "rms":
        noise = rounding.rms_dither(draws(), bits)
        code, header = codes.encode_rms(x, bits, noise)
    else:
        noise = rounding.short_dither(draws(), rounding.MOMENTUM_STREAM)
        code, header = getattr(codes, f"encode_{kind}")(x, bits, noise)
    code = codes.unpack(codes.pack(code, bits), bits, signed=kind != "rms").view(BLOCKS, 128)
    return getattr(codes, f"decode_{kind}")(code, header).double()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("kind", ["rms", "linear", "squared"])
def test_codes_are_unbiased_and_use_two_neighbours(kind, bits):
    row = torch.randn(128, generator=torch.Generator().manual_seed(0))
    row = row.exp() if kind == "rms" else row
    stored = round_trip(kind, row, bits)
    low, high = stored.amin(0), stored.amax(0)
    assert ((stored == low) | (stored == high)).all()
    # A draw's standard deviation is at most half the gap, and this allows five of the mean's.
    gap = (high - low).max() if kind == "linear" else high - low + row.abs() * 1e-2
    assert ((stored.mean(0) - row).abs() <= 2.5 * gap / BLOCKS**0.5).all()


@pytest.mark.parametrize(("decades", "error"), [(0.3, 0.008), (2, 0.032), (16, 0.25)])
def test_rms_steps_follow_the_spread_of_the_block(decades, error):
    row = torch.logspace(4 - decades, 4, 128)
    assert (round_trip("rms", row, 8) / row - 1).abs().max() <= error


@pytest.mark.parametrize("bits", [8, 4])
def test_dead_elements_stay_zero_and_cost_the_others_nothing(bits):
    row = torch.linspace(1, 2, 128)
    dead = row.clone()
    dead[5:9] = torch.tensor([0, 1e-30, 0, 1e-16])
    stored, expected = round_trip("rms", dead, bits), round_trip("rms", row, bits)
    expected[:, 5:9] = 0
    assert torch.equal(stored, expected)


def test_four_bits_raise_what_they_cannot_span():
    row = torch.logspace(-12, 4, 128)
    stored = round_trip("rms", row, 4)
    assert (stored > row / 2).all()
    assert (stored[:, -20:] < 2 * row[-20:]).all()


def test_dithers_are_independent_between_steps_and_streams():
    def uniform(step, stream):
        return rounding.dither(draws(step), stream)[:, 0] / 2**32

    streams = (rounding.WEIGHT_STREAM, rounding.RMS_STREAM, rounding.MOMENTUM_STREAM)
    samples = torch.stack([uniform(step, stream) for step in (1, 2) for stream in streams])
    assert (samples.mean(1) - 0.5).abs().max() < 0.03
    assert (samples.corrcoef() - torch.eye(6)).abs().max() < 0.1


@pytest.mark.parametrize("sign", [1, -1])
def test_a_fused_multiply_add_rounds_once(sign):
    """The product lies halfway between two floats, and the term is too small for float64's sum."""
    factor = 1 + 2.0**-12
    terms = torch.tensor([2.0**-80, 0, -(2.0**-80)])
    actual = rounding.fma(torch.full((3,), sign * factor), factor, sign * terms)
    below = 1 + 2.0**-11
    assert (sign * actual).tolist() == [below + 2.0**-23, below, below]
