"""What the four GaLore optimizers have in common."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from support.galore import (
    OPTIMIZERS,
    PROJ_TYPES,
    assert_identical,
    small_model,
    through_file,
    train,
)
from torch import nn

from optlab.optim.galore import (
    GaLoreAdafactor,
    GaLoreAdamW,
    GaLoreAdamW8bit,
    Projection,
    QGaLoreAdamW8bit,
    base,
    galore_param_groups,
    moments8bit,
)
from optlab.testing import Capabilities, check_optimizer, state_bytes

INVALID = {
    "lr": -1.0,
    "weight_decay": float("nan"),
    "rank": 0,
    "update_proj_gap": 2.5,
    "scale": 0,
    "proj_type": "up",
    "svd": "fast",
    "seed": "one",
    "rnak": 4,
}
CLAIMS = {
    GaLoreAdamW: (4 * 3 * 4 / 256, {"betas": (0.9, 1.0), "eps": -1, "correct_bias": "no"}),
    GaLoreAdafactor: (4 * 5 / 256, {"eps": 1e-8, "beta1": 1, "decay_rate": 1, "warmup_init": True}),
    GaLoreAdamW8bit: (4 * 3 * 4 / 256, {"min_8bit_size": -1, "is_paged": 2, "proj_bits": 4}),
    QGaLoreAdamW8bit: (
        (4 * 2 * 4 + 2 + 4) / 256,
        {"proj_bits": 3, "proj_group_size": 0, "cos_threshold": 2, "gamma_proj": 0.5}
        | {"queue_size": 0, "int8_weights": True},
    ),
}


@pytest.mark.parametrize("svd", ["exact", "randomized"])
@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_conformance(cls, svd):
    size, invalid = CLAIMS[cls]
    factory = partial(cls, lr=0.01, rank=4, update_proj_gap=3, svd=svd)
    capabilities = Capabilities.like_adamw(
        bytes_per_parameter=size, invalid_options=INVALID | invalid
    )
    assert {"bytes_per_parameter", "invalid_options"} < set(check_optimizer(factory, capabilities))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("svd", ["exact", "randomized"])
@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_conformance_on_cuda(cls, svd, dtype):
    factory = partial(cls, lr=0.01, rank=4, update_proj_gap=3, svd=svd)
    assert "resume" in check_optimizer(factory, Capabilities.like_adamw(device="cuda", dtype=dtype))


@pytest.mark.parametrize("svd", ["exact", "randomized"])
@pytest.mark.parametrize("proj_type", PROJ_TYPES)
@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_resume_matches_an_unbroken_run_with_no_extra_svd(cls, proj_type, svd, monkeypatch):
    def start(seed):
        model = small_model(seed)
        extra = {"min_8bit_size": 16} if issubclass(cls, GaLoreAdamW8bit) else {}
        if cls is QGaLoreAdamW8bit:
            extra |= {"queue_size": 1, "cos_threshold": -1.0}
        int8 = cls is QGaLoreAdamW8bit
        groups = galore_param_groups(model, 2, update_proj_gap=4, int8_weights=int8)
        return model, cls(groups, lr=0.01, proj_type=proj_type, svd=svd, **extra)

    model, optimizer = start(0)
    train(model, optimizer, range(3))
    saved = through_file((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, range(3, 9))

    calls, real = [], getattr(base, f"{svd}_svd")
    monkeypatch.setattr(base, f"{svd}_svd", lambda *args: calls.append(1) or real(*args))
    resumed, successor = start(1)
    resumed.load_state_dict(saved[0])
    successor.load_state_dict(saved[1])
    train(resumed, successor, range(3, 9))
    assert_identical(resumed.state_dict(), model.state_dict())
    assert_identical(successor.state_dict(), optimizer.state_dict())
    assert len(calls) == 2 * 2  # two matrices, at steps 4 and 8


@pytest.mark.parametrize("cls", [GaLoreAdafactor, GaLoreAdamW8bit, QGaLoreAdamW8bit])
def test_fp32_state_of_an_fp16_parameter_survives_loading(cls):
    param = nn.Parameter(torch.ones(16, 8, dtype=torch.float16))
    param.grad = torch.full_like(param, 1e-5)
    optimizer, successor = (cls([param], lr=0.01, rank=1) for _ in range(2))
    optimizer.step()
    successor.load_state_dict(through_file(optimizer.state_dict()))
    moment = successor.state[param]["exp_avg_sq_row" if cls is GaLoreAdafactor else "exp_avg_sq"]
    assert moment.dtype == torch.float32
    assert 0 < moment.max() < 1e-9  # zero in fp16
    assert_identical(successor.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("shape", [(40, 24), (24, 40)])
@pytest.mark.parametrize("proj_type", PROJ_TYPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_bytes_match_the_closed_form(shape, proj_type, dtype):
    (m, n), r = shape, 4
    moment, basis = {
        "std": (r * 40, r * 24),
        "reverse_std": (r * 24, r * 40),
        "right": (m * r, r * n),
        "left": (r * n, m * r),
        "full": (r * r, (m + n) * r),
    }[proj_type]
    param = nn.Parameter(torch.zeros(shape, dtype=dtype))
    param.grad = torch.randn_like(param)
    optimizer = GaLoreAdamW([param], rank=r, proj_type=proj_type)
    optimizer.step()
    assert state_bytes(optimizer) == (2 * moment + basis) * dtype.itemsize


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), float("-inf")])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_a_refresh_step_with_a_non_finite_gradient_is_skipped_whole(cls, steps, bad):
    model, twin = small_model(), small_model()
    optimizer, reference = (
        cls(galore_param_groups(m, 2, update_proj_gap=2), lr=0.01) for m in (model, twin)
    )
    train(model, optimizer, range(steps))
    before = through_file((model.state_dict(), optimizer.state_dict()))
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    model[2].weight.grad[3, 5] = bad
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_identical((model.state_dict(), optimizer.state_dict()), before)
    train(model, optimizer, range(steps, 5))
    train(twin, reference, range(5))
    assert_identical(model.state_dict(), twin.state_dict())


def test_projections_report_rank_and_refreshes():
    model = small_model()
    optimizer = GaLoreAdamW(galore_param_groups(model, 10, update_proj_gap=3))
    assert optimizer.projections() == []
    train(model, optimizer, range(7))
    assert optimizer.projections() == [
        Projection((16, 8), rank=8, steps=7, refreshes=3, update_proj_gap=3),
        Projection((12, 16), rank=10, steps=7, refreshes=3, update_proj_gap=3),
    ]


def test_the_automatic_rank_is_a_quarter_of_the_smaller_side():
    model = small_model()
    optimizer = GaLoreAdamW(model.parameters(), rank="auto")
    train(model, optimizer, range(1))
    assert [projection.rank for projection in optimizer.projections()] == [2, 3, 1]


def test_a_rank_given_to_the_optimizer_spares_the_groups_that_were_left_out():
    model = small_model()
    optimizer = GaLoreAdamW(galore_param_groups(model, 2), rank=3, scale=0.5)
    train(model, optimizer, range(1))
    assert [(p.shape, p.rank) for p in optimizer.projections()] == [((16, 8), 2), ((12, 16), 2)]
    assert [group.get("scale") for group in optimizer.param_groups] == [0.5, None, None]


def test_an_optimizer_that_would_project_nothing_says_so():
    with pytest.warns(UserWarning, match="projects nothing"):
        GaLoreAdamW(small_model().parameters())
    with pytest.raises(ValueError, match="rank is set, but none of its parameters is a matrix"):
        GaLoreAdamW([nn.Parameter(torch.ones(8))], rank=2)


def test_the_caller_s_dictionary_is_the_live_group_as_in_torch():
    groups = galore_param_groups(small_model(), 2)
    assert GaLoreAdamW(groups).param_groups[0] is groups[0]


def test_a_refused_group_is_not_added():
    model = small_model()
    optimizer = GaLoreAdamW([model[0].weight], rank=2)
    with pytest.raises(ValueError, match="proj_type must be one of std"):
        optimizer.add_param_group({"params": [model[2].weight], "proj_type": "diagonal"})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("options", "name"),
    [({"lr": 0.1, "relative_step": True}, "lr=None"), ({"relative_step": False}, "an lr")],
)
def test_adafactor_refuses_two_step_sizes_or_none(options, name):
    with pytest.raises(ValueError, match=f"relative_step=.* needs {name}"):
        GaLoreAdafactor(small_model().parameters(), rank=2, **options)


def test_unsupported_tensors_are_refused():
    with pytest.raises(ValueError, match="complex"):
        GaLoreAdamW([nn.Parameter(torch.ones(4, 4, dtype=torch.cfloat))], rank=2)
    with pytest.raises(ValueError, match="float64"):
        GaLoreAdamW8bit(small_model(dtype=torch.float64).parameters(), rank=2)
    embedding = nn.Embedding(8, 4, sparse=True)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="sparse=False"):
        GaLoreAdamW(embedding.parameters(), rank=2).step()


def test_foreign_and_newer_state_is_refused():
    params = list(small_model().parameters())
    optimizer = GaLoreAdamW(params, rank=2)
    for other in torch.optim.AdamW(params), GaLoreAdamW8bit(params, rank=2):
        with pytest.raises(ValueError, match="not saved by optlab's GaLoreAdamW"):
            optimizer.load_state_dict(other.state_dict())
    newer = optimizer.state_dict()
    newer["param_groups"][0]["galore_format"] += 1
    with pytest.raises(ValueError, match="upgrade optlab"):
        optimizer.load_state_dict(newer)


def test_a_deep_copy_trains_like_the_original():
    model = small_model()
    optimizer = QGaLoreAdamW8bit(galore_param_groups(model, 2, int8_weights=True), lr=0.01)
    train(model, optimizer, range(2))
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    assert train(twin, twin_optimizer, range(2, 5)) == train(model, optimizer, range(2, 5))
    assert_identical(twin.state_dict(), model.state_dict())


def test_a_step_inside_autocast_keeps_its_precision():
    results = []
    for enabled in (False, True):
        torch.manual_seed(0)
        param = nn.Parameter(torch.zeros(16, 8))
        param.grad = torch.randn_like(param)
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            GaLoreAdamW([param], rank=2).step()
        results.append(param)
    assert torch.equal(*results)


def paging_run(device, is_paged):
    generator = torch.Generator().manual_seed(0)
    params = [nn.Parameter(torch.zeros(shape, device=device)) for shape in [(50_000, 4), (5000,)]]
    optimizer = GaLoreAdamW8bit(params, rank=2, is_paged=is_paged)
    for _ in range(2):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(device)
        optimizer.step()
        saved = through_file(optimizer.state_dict())
        optimizer = GaLoreAdamW8bit(params, rank=2, is_paged=is_paged)
        optimizer.load_state_dict(saved)
    return params, [getattr(optimizer.state[p]["exp_avg_sq"], "is_paged", False) for p in params]


def test_paging_on_the_cpu_is_reported_and_pages_nothing():
    with pytest.warns(UserWarning, match="is_paged needs CUDA"):
        assert paging_run("cpu", True)[1] == [False, False]


@pytest.mark.filterwarnings("ignore:is_paged needs CUDA")
def test_large_moments_are_paged_and_prefetched_also_after_loading(monkeypatch):
    def managed(*shape, dtype, device):
        tensor = torch.full(shape, 99, dtype=dtype)
        tensor.is_paged = True
        return tensor

    prefetched = []
    monkeypatch.setattr(moments8bit, "_can_page", lambda device: True)
    monkeypatch.setattr("bitsandbytes.functional.get_paged", managed)
    monkeypatch.setattr("bitsandbytes.functional.prefetch_tensor", prefetched.append)
    params, paged = paging_run("cpu", True)
    assert (paged, len(prefetched)) == ([True, False], 4)
    assert_identical(params, paging_run("cpu", False)[0])


@pytest.mark.gpu
def test_paged_state_on_cuda_gives_the_same_weights():
    params, paged = paging_run("cuda", True)
    assert paged == [True, False]
    assert_identical(params, paging_run("cuda", False)[0])


def test_importing_loads_neither_bitsandbytes_nor_the_harness():
    code = "import sys, optlab.optim.galore; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"bitsandbytes", "pandas", "pydantic", "optlab.catalog"} & set(loaded)
