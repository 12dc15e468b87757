"""A gradient of zeros has no singular vectors, so it must not decide a basis."""

import pytest
import torch

from optlab.optim import GaLoreAdafactor, GaLoreAdamW, GaLoreAdamW8bit, QGaLoreAdamW8bit

GRADS = torch.randn(6, 16, 12, generator=torch.Generator().manual_seed(0))
ZERO = torch.zeros(16, 12)


def trained(kind, grads, **options):
    weight = torch.nn.Parameter(torch.ones(16, 12))
    optimizer = kind([weight], lr=0.01, weight_decay=0.0, rank=2, update_proj_gap=2, **options)
    for grad in grads:
        weight.grad = grad.clone()
        optimizer.step()
    return weight, optimizer.state[weight]


@pytest.mark.parametrize("svd", ["exact", "randomized"])
@pytest.mark.parametrize("kind", [GaLoreAdamW, GaLoreAdafactor, GaLoreAdamW8bit, QGaLoreAdamW8bit])
def test_zeros_at_the_start_change_nothing(kind, svd):
    with_zeros = trained(kind, [ZERO, ZERO, *GRADS], svd=svd)
    torch.testing.assert_close(with_zeros, trained(kind, GRADS, svd=svd), rtol=0, atol=0)


def test_a_later_refresh_waits_for_a_gradient_while_the_momentum_goes_on():
    def projector(grad):
        right = torch.linalg.svd(grad.double()).Vh[:2].float()
        return right.T @ right

    before, _ = trained(GaLoreAdamW, GRADS[:2])
    for more, source in ([ZERO], GRADS[0]), ([ZERO, GRADS[2]], GRADS[2]):
        weight, state = trained(GaLoreAdamW, [*GRADS[:2], *more])
        basis = state["right_basis"]
        torch.testing.assert_close(basis.T @ basis, projector(source))
        assert not torch.equal(weight, before)
