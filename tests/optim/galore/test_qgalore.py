"""Q-GaLore's quantizer, packed bases and lazy refresh."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.galore import assert_identical, small_model, through_file, train
from torch import nn

from optlab.optim.galore import GaLoreAdamW8bit, QGaLoreAdamW8bit, base, galore_param_groups
from optlab.optim.galore.quantize import dequantize, quantize


def test_quantizer_on_a_worked_example():
    # The range of 3 gives a scale of 0.2 and a zero point of 5, so the codes are 0, 5, 7 and 15.
    stored = quantize(torch.tensor([-1.0, 0.05, 0.45, 2.0]), 4, 4)
    assert stored.codes.tolist() == [0 + 16 * 5, 7 + 16 * 15]
    assert (stored.scale.item(), stored.zero.item()) == (pytest.approx(0.2), 5)
    assert dequantize(stored, 4, 4, 4).tolist() == pytest.approx([-1.0, 0.0, 0.4, 2.0])


@given(
    count=st.integers(1, 70),
    bits=st.sampled_from([2, 4, 8]),
    group_size=st.integers(1, 40),
    shift=st.sampled_from([0.0, 10.0, -10.0]),
)
def test_values_return_within_half_a_step_even_on_one_side_of_zero(count, bits, group_size, shift):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count)) + shift
    stored = quantize(values, bits, group_size)
    assert stored.codes.untyped_storage().nbytes() == math.ceil(count * bits / 8)
    restored = dequantize(stored, bits, group_size, count)
    for group, back in zip(values.split(group_size), restored.split(group_size), strict=True):
        step = (max(group.max(), 0) - min(group.min(), 0)) / (2**bits - 1)
        assert (group - back).abs().max() <= 0.501 * step + 1e-6


def test_stochastic_rounding_goes_up_with_the_fraction_s_probability():
    values = torch.cat([torch.tensor([0.0, 255.0]), torch.full((20_000,), 7.3)])
    codes = quantize(values, 8, len(values), torch.Generator().manual_seed(0)).codes[2:]
    assert codes.unique().tolist() == [7, 8]
    assert codes.float().mean().item() == pytest.approx(7.3, abs=0.01)


def refreshes(steps, monkeypatch, signs=(1,), resume_at=None, **options):
    """The steps that refresh, when the first singular vector only ever changes its sign."""
    seen = []

    def svd(grad, rank):
        seen.append(step)
        vector = torch.full((1, 4), signs[len(seen) % len(signs)] / 2)
        return vector.T, vector

    monkeypatch.setattr(base, "exact_svd", svd)
    param = nn.Parameter(torch.zeros(4, 4))
    param.grad = torch.ones(4, 4)
    optimizer = QGaLoreAdamW8bit([param], rank=1, update_proj_gap=10, **options)
    for step in range(steps):
        if step == resume_at:
            saved = through_file(optimizer.state_dict())
            optimizer = QGaLoreAdamW8bit([param], rank=1)
            optimizer.load_state_dict(saved)
        optimizer.step()
    return seen


@pytest.mark.parametrize("resume_at", [None, 35, 65])
def test_the_gap_doubles_once_the_queue_is_full(monkeypatch, resume_at):
    expected = [0, 10, 20, 30, 40, 50, 60, 80, 160, 320]
    assert refreshes(330, monkeypatch, resume_at=resume_at) == expected


def test_a_flipped_sign_counts_against_the_basis(monkeypatch):
    assert refreshes(100, monkeypatch, signs=(1, -1)) == list(range(0, 100, 10))


def test_the_mean_of_the_queue_decides(monkeypatch):
    # The cosines alternate between -1 and 1, so a queue of two has the mean 0.
    options = {"signs": (1, 1, -1, -1), "queue_size": 2, "gamma_proj": 1.5}
    assert refreshes(50, monkeypatch, cos_threshold=0.0, **options) == [0, 10, 20, 30, 44]
    assert refreshes(50, monkeypatch, cos_threshold=0.1, **options) == [0, 10, 20, 30, 40]


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_update_uses_the_packed_basis(bits):
    torch.manual_seed(0)
    param = nn.Parameter(torch.zeros(48, 32))
    param.grad = torch.randn_like(param)
    optimizer = QGaLoreAdamW8bit([param], lr=1.0, weight_decay=0, rank=4, proj_bits=bits)
    optimizer.step()
    assert optimizer.state[param]["right_codes"].nbytes == 4 * 32 * bits // 8
    assert "right_basis" not in optimizer.state[param]
    exact = torch.linalg.svd(param.grad).Vh[:4]
    step = (exact.max() - exact.min()) / (2**bits - 1)
    zero = -(exact.min() / step).round()
    basis = step * (((exact / step).round() + zero).clamp(0, 2**bits - 1) - zero)
    torch.testing.assert_close(param.detach(), -(param.grad @ basis.T).sign() @ basis)


def test_without_its_additions_q_galore_is_8bit_galore():
    models = small_model(), small_model()
    groups = [galore_param_groups(model, 2, update_proj_gap=1) for model in models]
    train(models[0], GaLoreAdamW8bit(groups[0]), range(9))
    train(models[1], QGaLoreAdamW8bit(groups[1], proj_quant=False, gamma_proj=1), range(9))
    assert_identical(*(model.state_dict() for model in models))
