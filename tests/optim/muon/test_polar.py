"""The Newton-Schulz iteration: the torch reference and the C kernel against float64."""

import pytest
import torch
from support.muon import distance, polar

from optlab.optim.fused.cpu import polar as cpu_polar
from optlab.optim.fused.muon.polar import COEFFICIENTS, choose_method, orthogonalize

ROUNDS = COEFFICIENTS["polar-express"]


@pytest.fixture(params=["float32", "bfloat16", "kernel"])
def run(request):
    kernel = request.param == "kernel"
    if kernel and not cpu_polar.is_available():
        pytest.skip("this processor has no bf16 instructions")
    dtype = torch.float32 if request.param == "float32" else torch.bfloat16

    def run(x, rounds=ROUNDS):
        return orthogonalize(x.to(dtype, copy=True), rounds, kernel=kernel).double()

    run.tolerance = 1e-4 if dtype == torch.float32 else 0.1
    return run


def gaussian(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "least", "low", "high"),
    [
        ("classic", 1e-3, 0.471, 1.202),
        ("classic", 3e-3, 0.682, 1.202),
        ("polar-express", 1e-3, 0.729, 1.124),
        ("polar-express", 3e-3, 0.846, 1.124),
    ],
)
def test_the_coefficients_map_singular_values_into_their_known_ranges(name, least, low, high):
    x = least ** torch.linspace(0, 1, 20_000, dtype=torch.float64)
    for a, b, c in COEFFICIENTS[name]:
        x = a * x + b * x**3 + c * x**5
    assert (x.min().item(), x.max().item()) == pytest.approx((low, high), abs=1e-3)


@pytest.mark.parametrize("name", COEFFICIENTS)
@pytest.mark.parametrize(
    "shape",
    [(1, 1), (3, 40), (5, 7), (33, 35), (35, 33), (64, 64), (130, 40), (40, 300), (170, 161)],
)
def test_it_follows_the_singular_values_in_float64(run, shape, name):
    x = gaussian(3, *shape)
    assert distance(run(x, COEFFICIENTS[name]), polar(x, name)) < run.tolerance


@pytest.mark.parametrize("shape", [(2, 4), (4, 8), (8, 16), (24, 9), (6, 6)])
def test_matrices_with_dominant_rows_do_not_overshoot(run, shape):
    """Longer Gram segments, or no margin between them, give singular values in the hundreds."""
    x = gaussian(1500, *shape) * gaussian(1500, shape[0], 1) ** 3
    assert torch.linalg.svdvals(run(x)).max() < 1.25


def test_a_single_row_keeps_its_direction(run):
    """Its one singular value lies where the rounds are steepest, so only its range is certain."""
    x = gaussian(50, 1, 40)
    result = run(x)
    sizes = result.norm(dim=2, keepdim=True)
    assert 0.8 < sizes.min() <= sizes.max() < 1.2
    assert distance(result / sizes, x / x.norm(dim=2, keepdim=True)) < 0.02


def test_the_size_of_a_matrix_does_not_matter_until_it_vanishes(run):
    x = gaussian(1, 40, 72).bfloat16().float()
    results = run(torch.cat([x, x * 2.0**124, x * 2.0**-20, x * 2.0**-50, x * 0]))
    assert distance(results[1], results[0]) == distance(results[2], results[0]) == 0
    assert results[3].abs().max() < 1e-4
    assert not results[4].any()


def test_a_nan_stays_in_its_own_matrix(run):
    x = gaussian(2, 8, 40)
    x[0, 0, 0] = torch.nan
    assert run(x).isnan().flatten(1).any(1).tolist() == [True, False]


@pytest.mark.skipif(not cpu_polar.is_available(), reason="needs bf16 instructions")
@pytest.mark.parametrize("shape", [(1, 150, 300), (3, 200, 130), (7, 20, 40)])
def test_threads_and_neighbours_change_no_bit_of_the_kernel_s_result(shape):
    x, before = gaussian(*shape).bfloat16(), torch.get_num_threads()
    alone = torch.cat([orthogonalize(each[None].clone(), ROUNDS, kernel=True) for each in x])
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            assert torch.equal(orthogonalize(x.clone(), ROUNDS, kernel=True), alone)
    finally:
        torch.set_num_threads(before)


def test_bf16_is_chosen_only_where_it_has_instructions(monkeypatch):
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    assert choose_method("auto", cpu, "cpu-avx2") == (torch.float32, False)
    assert choose_method("bfloat16", cpu, "torch") == (torch.bfloat16, False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert choose_method("auto", cpu, "cpu-avx512") == (torch.float32, False)
    for capability, dtype in (((7, 5), torch.float32), ((8, 0), torch.bfloat16)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, found=capability: found)
        assert choose_method("auto", cuda, "triton") == (dtype, False)
