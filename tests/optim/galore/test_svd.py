import pytest
import torch
from support.galore import small_model, train

from optlab.optim.galore import GaLoreAdamW, galore_param_groups
from optlab.optim.galore.svd import randomized_svd


def sketch(seed):
    return torch.Generator().manual_seed(seed)


def falling_spectrum(rows, columns):
    count = min(rows, columns)
    left = torch.linalg.qr(torch.randn(rows, count, generator=sketch(100))).Q
    right = torch.linalg.qr(torch.randn(columns, count, generator=sketch(101))).Q
    values = 1 / torch.arange(1, count + 1)
    return (left * values) @ right.T, values


@pytest.mark.parametrize("shape", [(256, 256), (300, 100), (100, 300)])
def test_randomized_bases_are_orthonormal_and_keep_the_energy(shape):
    matrix, values = falling_spectrum(*shape)
    left, right = randomized_svd(matrix, 16, sketch(0))
    torch.testing.assert_close(left.T @ left, torch.eye(16))
    torch.testing.assert_close(right @ right.T, torch.eye(16))
    assert (left.T @ matrix @ right.T).square().sum() > 0.995 * values[:16].square().sum()
    torch.testing.assert_close((left.T @ matrix @ right.T).diag(), values[:16], rtol=0.1, atol=0)


def test_the_sketch_does_not_decide_the_signs():
    matrix, _ = falling_spectrum(80, 60)
    first, _ = randomized_svd(matrix, 4, sketch(0))
    for seed in range(1, 6):
        assert (randomized_svd(matrix, 4, sketch(seed))[0] * first).sum(0).min() > 0.99


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_zero_gradient_gives_an_orthonormal_basis(dtype):
    """LoRA's first matrix has one at the first step."""
    left, right = randomized_svd(torch.zeros(20, 30, dtype=dtype), 4, sketch(0))
    torch.testing.assert_close(left.T @ left, torch.eye(4))
    torch.testing.assert_close(right @ right.T, torch.eye(4))


def test_sketches_follow_the_seed_and_leave_the_global_generator_alone():
    def run(seed):
        model = small_model()
        before = torch.get_rng_state()
        groups = galore_param_groups(model, 1, svd="randomized", seed=seed)
        train(model, GaLoreAdamW(groups), range(2))
        assert torch.equal(torch.get_rng_state(), before)
        return model[2].weight

    assert torch.equal(run(0), run(0))
    assert not torch.equal(run(0), run(1))
